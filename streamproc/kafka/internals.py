"""All uses of aiokafka's private API. Patches apply to individual objects, never to modules.

tests/kafka/test_internals.py fails when aiokafka changes that API.
"""

import asyncio
import logging
import random
import struct
import time
from collections.abc import Buffer, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from math import inf
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any

import anyio
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.codec import snappy_decode
from aiokafka.conn import AIOKafkaConnection, OAuthAuthenticator, create_conn
from aiokafka.errors import KafkaError
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.default_records import DefaultRecordBase, _DefaultRecordBatchPy
from aiokafka.record.util import calc_crc32c

from streamproc.kafka.topic_ids import DescribeTopics, split_leader_epochs

_CLOSE_TIMEOUT_SECONDS = 2
_METADATA_TIMEOUT_SECONDS = 3

# Callers report errors. Without a handler, Python would also print aiokafka's log records.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())


class _OAuthAuthenticator(OAuthAuthenticator):  # type: ignore[misc]
    """Reports a rejected token. aiokafka treats it as a success, and then finds no brokers."""

    async def step(self, payload: bytes | None) -> object:
        # Any challenge is a rejection. Acknowledging it yields the error (RFC 7628, 3.2.3).
        return (b"\x01", True) if payload else await super().step(payload)


class _Connection(AIOKafkaConnection):  # type: ignore[misc]
    def authenticator_oauth(self) -> _OAuthAuthenticator:
        return _OAuthAuthenticator(sasl_oauth_token_provider=self._sasl_oauth_token_provider)


def _copy_with_globals(function: Any, **overrides: object) -> Any:
    """Return a copy of `function` that sees `overrides` in place of its module's globals."""
    return FunctionType(
        function.__code__,
        function.__globals__ | overrides,
        argdefs=function.__defaults__,
        closure=function.__closure__,
        kwdefaults=function.__kwdefaults__,
    )


# aiokafka has no hook for the connection class, and a patched module would affect other clients.
_create_connection = _copy_with_globals(create_conn, AIOKafkaConnection=_Connection)


class Client(AIOKafkaClient):  # type: ignore[misc]
    """A client that never auto-creates topics, and raises the cause of a failed bootstrap."""

    leader_epochs: Mapping[tuple[str, int], int] = MappingProxyType({})
    throttled_until = -inf
    """The monotonic time at which the last delay that a broker imposed for a quota ends."""

    _bootstrap = _copy_with_globals(AIOKafkaClient.bootstrap, create_conn=_create_connection)
    _get_conn = _copy_with_globals(AIOKafkaClient._get_conn, create_conn=_create_connection)

    async def send(self, node_id: int, request: object, **options: Any) -> Any:
        response = await super().send(node_id, request, **options)
        if throttle_ms := getattr(response, "throttle_time_ms", 0):
            self.throttled_until = max(self.throttled_until, time.monotonic() + throttle_ms / 1000)
        return response

    async def bootstrap(self) -> None:
        try:
            await self._bootstrap()
        except KafkaError:
            # aiokafka only logs the cause. A direct connection attempt raises it.
            host, port, _ = self.hosts[0]
            connection = await _create_connection(host, port, **self._get_connection_options())
            connection.close()
            raise

    def _get_connection_options(self) -> dict[str, Any]:
        names = (
            "client_id request_timeout_ms ssl_context security_protocol sasl_mechanism "
            "sasl_plain_username sasl_plain_password sasl_kerberos_service_name "
            "sasl_kerberos_domain_name sasl_oauth_token_provider"
        )
        return {name: getattr(self, f"_{name}") for name in names.split()}

    async def _metadata_update(self, cluster_metadata: Any, topics: Collection[str]) -> bool:
        # aiokafka's request would auto-create a deleted topic, empty and with the default config.
        request = DescribeTopics(list(topics))
        brokers = list(self.cluster.brokers())
        for broker in random.sample(brokers, len(brokers)):
            with suppress(KafkaError, TimeoutError):
                async with asyncio.timeout(_METADATA_TIMEOUT_SECONDS):
                    metadata = await self.send(broker.nodeId, request)
                if metadata.brokers:
                    metadata, self.leader_epochs = split_leader_epochs(metadata)
                    cluster_metadata.update_metadata(metadata)
                    return True
        # A failed connection triggers another update immediately, which would be a busy loop.
        await asyncio.sleep(0.2)
        return False


def patch_producer(producer: AIOKafkaProducer) -> Client:
    """Make a new `producer` use `Client` and wrap sequence numbers to 0. Returns its client."""
    producer.client.__class__ = Client
    sequences = get_sequence_numbers(producer)

    def increment_sequence_number(partition: object, count: int) -> None:
        # Brokers expect a wrap to 0. aiokafka wraps to -2**31, and every later batch is rejected.
        sequences[partition] = (sequences[partition] + count) % 2**31

    producer._txn_manager.increment_sequence_number = increment_sequence_number
    client: Client = producer.client
    return client


def get_sequence_numbers(producer: AIOKafkaProducer) -> dict[object, int]:
    numbers: dict[object, int] = producer._txn_manager._sequence_numbers
    return numbers


def patch_consumer(consumer: AIOKafkaConsumer) -> None:
    consumer._client.__class__ = Client


def get_builder_factory(producer: AIOKafkaProducer, max_bytes: int) -> Callable[[], Any]:
    """Return a function that creates aiokafka's compiled batch builder, for this producer."""

    def create_builder() -> Any:
        producer._message_accumulator._batch_size = max(1, max_bytes)
        return producer.create_batch()._builder

    return create_builder


class PrebuiltBatch(BatchBuilder):  # type: ignore[misc]
    """Lets `send_batch` send an encoded batch. aiokafka would compress it again for each topic."""

    def __init__(self, data: bytearray, record_count: int) -> None:
        self._buffer = data.copy()
        self._relative_offset = record_count
        self._closed = True

    def _set_producer_state(self, producer_id: int, epoch: int, base_sequence: int) -> None:
        header, buffer = DefaultRecordBase.HEADER_STRUCT, self._buffer
        *leading_fields, _, _, _, record_count = header.unpack_from(buffer)
        header.pack_into(
            buffer, 0, *leading_fields, producer_id, epoch, base_sequence, record_count
        )
        checksum = calc_crc32c(memoryview(buffer)[DefaultRecordBase.ATTRIBUTES_OFFSET :])
        struct.pack_into(">I", buffer, DefaultRecordBase.CRC_OFFSET, checksum)


class _BlockList(list[Buffer]):
    """Replaces a `BytesIO`, which copies its content each time that it grows."""

    write = list.append

    def getvalue(self) -> list[Buffer]:
        return self


_decode_snappy = _copy_with_globals(snappy_decode, io=SimpleNamespace(BytesIO=_BlockList))


def decompress_snappy_blocks(payload: Buffer) -> list[Buffer]:
    blocks = _decode_snappy(payload)
    return blocks if isinstance(blocks, list) else [blocks]


class _LenientBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _LenientBytes(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


def parse_batch_leniently(data: bytes) -> Iterable[Any]:
    """Parse the uncompressed batch `data`, allowing non-UTF-8 header names, as brokers do."""
    batch = _DefaultRecordBatchPy(data)
    batch._buffer = _LenientBytes(batch._buffer)
    records: Iterable[Any] = batch
    return records


async def confirm_membership(consumer: AIOKafkaConsumer) -> bool:
    """Send a heartbeat, and return True if the membership and assignment are still current."""
    coordinator = consumer._coordinator
    subscription = consumer._subscription

    def is_assignment_stable() -> bool:
        return not (
            subscription.reassignment_in_progress
            or coordinator.need_rejoin(subscription.subscription)
        )

    return is_assignment_stable() and await coordinator._do_heartbeat() and is_assignment_stable()


async def close_client(client: AIOKafkaClient) -> None:
    """Close the sockets, even in a cancelled scope."""
    with anyio.move_on_after(_CLOSE_TIMEOUT_SECONDS, shield=True), suppress(KafkaError, OSError):
        await client.close()


async def discard_producer(producer: AIOKafkaProducer) -> None:
    """Close `producer` without flushing. Its `stop()` would wait for the brokers indefinitely."""
    producer._closed = True
    sender = producer._sender.sender_task
    with anyio.CancelScope(shield=True):
        await _cancel_until_done(sender)
        await _cancel_owned_tasks(producer._sender)
        transaction = producer._txn_manager.wait_for_transaction_end()
        if transaction is not None and transaction.done() and not transaction.cancelled():
            transaction.exception()  # asyncio logs a traceback for an unretrieved exception.
    await close_client(producer.client)


async def discard_consumer(consumer: AIOKafkaConsumer) -> None:
    """Try to leave the group within a short timeout, and close `consumer` in any case."""
    with anyio.CancelScope(shield=True):
        # stop() can raise a spurious CancelledError, which must not reach the caller's task.
        stop_task = asyncio.create_task(consumer.stop())
        await asyncio.wait([stop_task], timeout=_CLOSE_TIMEOUT_SECONDS)
        await _cancel_until_done(stop_task)
        for component in (consumer._coordinator, consumer._fetcher):
            await _cancel_owned_tasks(component)
    await close_client(consumer._client)


async def _cancel_owned_tasks(owner: object) -> None:
    """Cancel the tasks that run a method of `owner`, which keeps no references to them."""
    if owner is None:
        return
    for task in asyncio.all_tasks():
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame and frame.f_locals.get("self") is owner:
            await _cancel_until_done(task)


async def _cancel_until_done(task: asyncio.Task[Any] | None) -> None:
    """Cancel `task` repeatedly: after one cancellation, aiokafka's tasks await their subtasks."""
    if task is None:
        return
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.01)
    if not task.cancelled():
        task.exception()
