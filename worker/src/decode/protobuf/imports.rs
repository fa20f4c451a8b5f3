//! The files that a registry lets a schema import without a reference, as far as the wire format needs them.

use protox::Error;
use protox::file::{File, FileResolver, GoogleFileResolver};

const META: &str = r#"
    import "google/protobuf/descriptor.proto";
    message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
    extend google.protobuf.FileOptions { Meta file_meta = 1088; }
    extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
    extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
    extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
    extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#;

const DATE_TIME: &str = r#"
    import "google/protobuf/duration.proto";
    message DateTime {
        int32 year = 1; int32 month = 2; int32 day = 3; int32 hours = 4; int32 minutes = 5; int32 seconds = 6;
        int32 nanos = 7;
        oneof time_offset { google.protobuf.Duration utc_offset = 8; TimeZone time_zone = 9; }
    }
    message TimeZone { string id = 1; string version = 2; }"#;

const INTERVAL: &str = r#"
    import "google/protobuf/timestamp.proto";
    message Interval { google.protobuf.Timestamp start_time = 1; google.protobuf.Timestamp end_time = 2; }"#;

pub struct BuiltIn;

impl FileResolver for BuiltIn {
    fn open_file(&self, name: &str) -> Result<File, Error> {
        let body = match name.trim_end_matches(".proto") {
            "confluent/meta" => META,
            "confluent/type/decimal" | "confluent/types/decimal" => {
                let body = "message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }";
                return source(name, "confluent.type", body);
            }
            "google/type/date" => "message Date { int32 year = 1; int32 month = 2; int32 day = 3; }",
            "google/type/datetime" => DATE_TIME,
            "google/type/dayofweek" => {
                "enum DayOfWeek { DAY_OF_WEEK_UNSPECIFIED = 0; MONDAY = 1; TUESDAY = 2; WEDNESDAY = 3; THURSDAY = 4; \
                 FRIDAY = 5; SATURDAY = 6; SUNDAY = 7; }"
            }
            "google/type/decimal" => "message Decimal { string value = 1; }",
            "google/type/interval" => INTERVAL,
            "google/type/latlng" => "message LatLng { double latitude = 1; double longitude = 2; }",
            "google/type/money" => "message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
            "google/type/timeofday" => {
                "message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }"
            }
            _ => return GoogleFileResolver::new().open_file(name),
        };
        source(name, &name.rsplit_once('/').unwrap_or_default().0.replace('/', "."), body)
    }
}

fn source(name: &str, package: &str, body: &str) -> Result<File, Error> {
    File::from_source(name, &format!("syntax = \"proto3\"; package {package}; {body}"))
}
