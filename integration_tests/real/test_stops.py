"""How `run` ends. The `test_stops_*` files cause each stop, and go on by the command that it names."""

import select
import socket

from deltalake import write_deltalake

from harness.table import Table
from stock import as_arrow, levels, messages, pipeline, stored


def test_a_stop_ends_run_only_when_no_pipeline_is_left(lakeweir, topic, table, tmp_path):
    foreign = Table.local(tmp_path / "foreign")
    write_deltalake(foreign.location, as_arrow(levels([100])))
    lakeweir.configure(stopped=pipeline(topic, foreign, "append"))
    lakeweir.call("run", status=1)

    lakeweir.configure(stopped=pipeline(topic, foreign, "append"), healthy=pipeline(topic, table, "append"))
    worker = lakeweir.start()
    worker.wait_for_log("`lakeweir offsets")
    topic.send(messages(levels(range(3))))
    worker.wait_for_end(topic, table)

    assert stored(table) == levels(range(3))
    assert stored(foreign) == levels([100])


def test_until_end_fails_when_it_is_told_to_leave_before_the_end(lakeweir, table):
    with socket.create_server(("127.0.0.1", 0)) as silent_broker:
        lakeweir.kafka_settings["brokers"] = f"127.0.0.1:{silent_broker.getsockname()[1]}"
        lakeweir.configure(stock=pipeline("stock", table, "append"))
        worker = lakeweir.start("run", "--until-end")
        worker.wait_until(lambda: select.select([silent_broker], [], [], 0)[0], "the worker to call the broker")

        worker.process.terminate()

        assert "before it had reached the end" in worker.wait_for_exit(1)
