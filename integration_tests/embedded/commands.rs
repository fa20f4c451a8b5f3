//! Exit statuses and messages.

use serde_json::json;

use crate::stage::Stage;

#[test]
fn a_bad_configuration_exits_with_2_and_names_the_key() {
    for (settings, says) in [
        ("uniqe_key = 'sku'", "pipelines.stock.uniqe_key"),
        ("schema = 'sku INT'\nunique_key = 'skew'", "pipelines.stock.unique_key"),
        ("schema = 'sku INT'\nunique_key = 'sku'\ndelete_when = 'sku +'", "pipelines.stock.delete_when"),
        ("schema = 'sku INT'\ntransform = 'SELECT skew FROM source'", "pipelines.stock.transform"),
    ] {
        let stage = Stage::new(settings);
        stage.call(&["run"], 2).expect_log(says);
        assert!(!stage.folder.path().join("stock").exists());
    }
}

#[test]
fn bad_usage_exits_with_2() {
    let stage = Stage::new("");
    stage.call(&["run", "stack"], 2).expect_log("choose among stock");
    stage.call(&["run", "-c", "absent.toml"], 2).expect_log("absent.toml");
    stage.call(&["query", "SELECT * FROM stack"], 2).expect_log("the pipelines are stock");
    stage.call(&["query", "SELEKT 1"], 2).expect_log("SELEKT");
    stage.call(&["offsets", "--set", "stock=1"], 2).expect_log("orders:0=1500");
}

#[test]
fn query_reads_and_never_writes() {
    let stage = Stage::new("schema = 'sku INT'");
    stage.call(&["query", "SELECT * FROM stock"], 1).expect_log("does not exist yet");
    stage.send(&[r#"{"sku": 1}"#]);
    stage.call(&["run", "--until-end"], 0);

    stage.call(&["query", "INSERT INTO stock (sku) VALUES (2)"], 2);
    stage.call(&["query", "COPY stock TO 'copy.csv'"], 2);
    assert_eq!(stage.query("SELECT sku FROM stock"), json!([{"sku": 1}]));
    assert_eq!(stage.query("SELECT count(*) AS n FROM stock_dead_letters"), json!([{"n": 0}]));
}

#[test]
fn offsets_changes_nothing_unasked() {
    let stage = Stage::new("schema = 'sku INT'");
    stage.send(&[r#"{"sku": 1}"#, r#"{"sku": 2}"#]);
    stage.call(&["offsets", "--set", "stock:0=1", "--yes"], 0);
    stage.call(&["offsets", "--to", "latest"], 2).expect_log("--yes");
    stage.call(&["offsets", "--to", "latest", "--dry-run"], 0).expect_log("1 passed over");
    stage.call(&["offsets", "--set", "stock:0=9", "--yes"], 1).expect_log("holds offsets 0 to 2");

    stage.call(&["run", "--until-end"], 0);
    assert_eq!(stage.query("SELECT sku FROM stock"), json!([{"sku": 2}]));
}
