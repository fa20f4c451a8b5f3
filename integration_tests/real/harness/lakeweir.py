"""The binary under test, with one configuration file."""

import json
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.kafka import unique_name
from harness.servers import Servers
from harness.waiting import PATIENCE_SECONDS
from harness.worker import Worker

SESSION_TIMEOUT_SECONDS = 6

Settings = Mapping[str, Any]


class Lakeweir:
    """Keeps its configuration and logs in `folder`. Closing it kills the workers that it started."""

    def __init__(self, binary: Path, folder: Path, servers: Servers) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.binary = binary.resolve(strict=True)
        self.folder = folder
        self.servers = servers
        self.config = folder / "lakeweir.toml"
        self.group = unique_name("group")
        self.kafka_properties = {
            "session.timeout.ms": str(SESSION_TIMEOUT_SECONDS * 1000),
            "heartbeat.interval.ms": "500",
        }
        self.workers: list[Worker] = []

    def configure(self, **pipelines: Settings) -> None:
        """Writes the file anew, with these pipelines."""
        sections: dict[str, Settings] = {
            "worker": {"scratch_dir": str(self.folder / "scratch")},
            "kafka": {"brokers": self.servers.brokers},
            "kafka.properties": {"group.id": self.group, **self.kafka_properties},
            **{f"pipelines.{name}": settings for name, settings in pipelines.items()},
        }
        if any(settings["table"].startswith("s3://") for settings in pipelines.values()):
            sections["storage"] = self.servers.storage
        self.config.write_text(
            "".join(f"[{name}]\n" + "\n".join(_toml_pairs(keys)) + "\n\n" for name, keys in sections.items())
        )

    def command_line(self, command: str, *arguments: str) -> list[str]:
        return [str(self.binary), command, "-c", str(self.config), *arguments]

    def call(
        self, command: str, *arguments: str, status: int = 0, seconds: float = PATIENCE_SECONDS
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end, and expects this exit status."""
        line = self.command_line(command, *arguments)
        log = self._new_log(command)
        with log.open("wb") as stderr:
            result = subprocess.run(
                line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, text=True, timeout=seconds
            )
        result.stderr = log.read_text(errors="replace")
        if result.returncode != status:
            raise AssertionError(
                f"{shlex.join(line)} exited with {result.returncode}, not {status}:\n{result.stderr[-4000:]}"
            )
        return result

    def run_until_end(self, status: int = 0) -> str:
        """Returns the log."""
        return self.call("run", "--until-end", status=status).stderr

    def start(self) -> Worker:
        self.workers.append(Worker(self.command_line("run"), self._new_log("worker")))
        return self.workers[-1]

    def logs(self) -> list[Path]:
        """One for each process so far, oldest first."""
        return sorted(self.folder.glob("*.log"))

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()

    def _new_log(self, name: str) -> Path:
        return self.folder / f"{len(self.logs()):04}-{name}.log"


def _toml_pairs(settings: Settings) -> list[str]:
    """JSON's strings, numbers, switches and lists are TOML's too."""
    return [
        f"{json.dumps(key)} = "
        + ("{" + ", ".join(_toml_pairs(value)) + "}" if isinstance(value, Mapping) else json.dumps(value))
        for key, value in settings.items()
    ]
