"""The declaration of every setting, with its default and description."""

import re
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from msgspec import Meta, field

from streamproc.alerting.settings import AlertSettings
from streamproc.capacity.settings import CapacitySettings
from streamproc.common.address import split_address
from streamproc.common.duration import Duration
from streamproc.model.cause_rule import CauseRule
from streamproc.model.runtime_name import MAX_RUNTIME_BYTES, normalize_runtime_name
from streamproc.settings.history import HistorySettings
from streamproc.settings.notify import NotifySettings
from streamproc.settings.schema_registry import SchemaRegistrySettings
from streamproc.settings.security import SecuritySettings
from streamproc.settings.serve import ServeSettings

_TOPIC_NAME_PATTERN = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_MAX_NAME_LENGTH = 200


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The top-level settings. Each nested struct is a table of the settings file."""

    bootstrap: Annotated[
        tuple[str, ...],
        Meta(min_length=1, description="Kafka bootstrap servers, each as HOST:PORT."),
    ] = ("127.0.0.1:9092",)
    name: Annotated[
        str,
        Meta(
            description="Application name: the prefix of the output topics and transactional IDs, "
            "and the consumer group ID."
        ),
    ] = "streamproc"
    input: Annotated[
        tuple[str, ...], Meta(min_length=1, description="Topics to read events from.")
    ] = ("resource-status",)
    default_runtime: Annotated[
        str, Meta(description="Runtime name for events that have no runtimeName.")
    ] = "default"
    timezone: Annotated[
        str | None,
        Meta(
            description="Time zone for timestamps that have no UTC offset, such as Europe/Berlin.",
            examples=["Europe/Berlin"],
        ),
    ] = None
    shards: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        Meta(
            description="Number of shards at the first start; only `reshard` changes it. If unset, "
            "it is derived from the input's partition count.",
            examples=[4],
        ),
    ] = None
    workers: Annotated[
        int, Meta(ge=1, le=256, description="Number of worker processes that run shards.")
    ] = 1
    listen: Annotated[
        str,
        Meta(
            description="HOST:PORT of the daemon's /healthz, /readyz and /metrics. Port 0 selects "
            "a free port."
        ),
    ] = "127.0.0.1:9464"
    retention: Annotated[
        Duration, Meta(description="How long a finished row is retained after its last change.")
    ] = Duration(24 * 3600)
    max_finished: Annotated[
        int, Meta(ge=1, description="Maximum number of finished rows. The oldest expire first.")
    ] = 1_000_000
    max_expired: Annotated[
        int,
        Meta(
            ge=1,
            description="Approximate number of expired containers whose keys are retained, so "
            "that their late events are ignored.",
        ),
    ] = 5_000_000
    max_live: Annotated[
        int,
        Meta(
            ge=1,
            description="Maximum number of NEW and RUNNING rows. Beyond it, the event that would "
            "create another is a dead letter.",
        ),
    ] = 5_000_000
    completions_retention: Annotated[
        Duration,
        Meta(description="How long `<name>.completions` retains finished rows. 0s disables it."),
    ] = Duration(15 * 24 * 3600)
    cause_rules: Annotated[
        tuple[CauseRule, ...],
        Meta(description="Rules that give a cause or a reason, before the built-in rules."),
    ] = ()
    commit_interval: Annotated[
        Duration,
        Meta(
            description="Time between the commits of a shard that has no backlog, from 10ms to 5s."
        ),
    ] = Duration(0.1)
    session_timeout: Annotated[
        Duration,
        Meta(
            description="Time without a heartbeat after which a worker's shards are reassigned, "
            "from 1s to 5m."
        ),
    ] = Duration(6)
    connect_timeout: Annotated[
        Duration, Meta(description="How long a command waits for a response from Kafka.")
    ] = Duration(10)
    compression: Annotated[
        Literal["snappy", "zstd", "lz4", "gzip", "none"],
        Meta(description="Compression codec of the records that streamproc writes."),
    ] = "snappy"
    skip_corrupt_batches: Annotated[
        tuple[
            Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]+:[0-9]+:[0-9]+$")],
            ...,
        ],
        Meta(description="Corrupt input batches to skip, each as TOPIC:PARTITION:OFFSET."),
    ] = ()
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Meta(description="Minimum level of the messages that are logged."),
    ] = "info"
    log_format: Annotated[
        Literal["auto", "json", "text"],
        Meta(description="Log format. With auto, it is text on a terminal and JSON otherwise."),
    ] = "auto"
    security: SecuritySettings = field(default_factory=SecuritySettings)
    schema_registry: SchemaRegistrySettings = field(default_factory=SchemaRegistrySettings)
    alerts: AlertSettings = field(default_factory=AlertSettings)
    notify: NotifySettings = field(default_factory=NotifySettings)
    serve: ServeSettings = field(default_factory=ServeSettings)
    history: HistorySettings = field(default_factory=HistorySettings)
    capacity: dict[str, CapacitySettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._validate_addresses()
        self._validate_topics()
        self._validate_default_runtime()
        self._validate_timezone()
        if not 0.01 <= self.commit_interval <= 5:
            raise ValueError("commit_interval must be from 10ms to 5s")
        if not 1 <= self.session_timeout <= 300:
            raise ValueError("session_timeout must be from 1s to 5m")
        for name in ("retention", "connect_timeout"):
            if not getattr(self, name):
                raise ValueError(f"{name} must be greater than zero")

    def _validate_addresses(self) -> None:
        for name, addresses in (("bootstrap", self.bootstrap), ("listen", [self.listen])):
            for address in addresses:
                try:
                    split_address(address)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None

    def _validate_topics(self) -> None:
        for name, topics in (("name", [self.name]), ("input", self.input)):
            for topic in topics:
                if not _TOPIC_NAME_PATTERN.fullmatch(topic):
                    raise ValueError(
                        f"{name}: {topic!r} is not a Kafka topic name "
                        "(1 to 249 letters, digits, '.', '_' or '-')"
                    )
        if len(self.name) > _MAX_NAME_LENGTH:
            raise ValueError(f"name must be at most {_MAX_NAME_LENGTH} characters")
        msgspec.structs.force_setattr(self, "input", tuple(dict.fromkeys(self.input)))

    def _validate_default_runtime(self) -> None:
        runtime = normalize_runtime_name(self.default_runtime)
        if not 0 < len(runtime.encode()) <= MAX_RUNTIME_BYTES:
            raise ValueError(f"default_runtime must be 1 to {MAX_RUNTIME_BYTES} bytes")
        msgspec.structs.force_setattr(self, "default_runtime", runtime)

    def _validate_timezone(self) -> None:
        if self.timezone is not None:
            try:
                ZoneInfo(self.timezone)
            except ZoneInfoNotFoundError, ValueError, OSError:
                raise ValueError(
                    f"timezone: {self.timezone!r} is not a zone name such as UTC or Europe/Berlin"
                ) from None
