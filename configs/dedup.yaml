# Each click once, however often its producer sends it.
#
#   lakeweir run -c configs/dedup.yaml

kafka:
  brokers: "${KAFKA_BROKERS:-localhost:9092}"

pipelines:
  clicks:
    # A list of one may be a plain string.
    topics: clicks
    table: lake/clicks

    # A record is a duplicate if a row has its click_id and a clicked_at within three hours of its own.
    # Without a lookback, a click_id is never taken twice, and the index holds every one of them.
    strategy: dedup
    unique_key: click_id
    event_time: clicked_at
    lookback: 3h

    partition_by: day
    schema: >
      click_id STRING NOT NULL,
      clicked_at TIMESTAMP,
      day DATE,
      page STRUCT<url: STRING, referrer: STRING>
