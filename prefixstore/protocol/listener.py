"""The engine's end of its socket. Each connection has a thread, for as long as it lasts."""

import os
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.log import log, to_report
from prefixstore.protocol import channel, spool
from prefixstore.protocol.messages import Message
from prefixstore.store.folder import DRAFT_PREFIX, RUN, Folder


class Listener(socketserver.ThreadingUnixStreamServer):
    timeout: float = 0.2
    daemon_threads = True

    def __init__(self, folder: Folder, answer: Callable[[Message], object]) -> None:
        super().__init__("", socketserver.BaseRequestHandler, bind_and_activate=False)
        self._folder, self._answer = folder, answer
        name = secrets.token_hex(8)
        self._path = folder.path / RUN / f"{name}.socket"
        self._file: os.stat_result | None = None
        try:
            self._listen_in_store()
        except OSError:
            self.socket.bind(f"\0{channel.abstract_start(folder)}{name}")
            self.socket.listen(socket.SOMAXCONN)
        self._connections: set[socket.socket] = set()
        self._is_failing = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="prefixstore-socket", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.server_close()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with suppress(OSError):
            self._path.unlink()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            accepted = self.socket.accept()
        except OSError as error:  # such as no descriptor to spare
            self._note_failure(error)
            raise
        self._is_failing = False
        return accepted

    def verify_request(self, request: Any, client_address: Any) -> bool:
        has_file_permissions = self._file is not None
        return has_file_permissions or channel.is_own_user(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        try:
            while not self._closed.is_set():
                channel.send(request, self._reply(channel.receive(request)))
        except OSError:  # the other end has gone
            pass
        finally:
            self._connections.remove(request)

    def _run(self) -> None:
        """It also tidies up after killed builds."""
        while not self._closed.is_set():
            try:
                if self._is_lost():
                    self._listen_in_store()
            except OSError as error:
                self._note_failure(error)
            spool.clear_abandoned(self._folder)
            self.handle_request()

    def _note_failure(self, error: OSError) -> None:
        if not self._is_failing:
            log.warning("prefixstore: the engine's socket failed, and retries: %s", error)
        self._is_failing = True
        self._closed.wait(self.timeout)

    def _listen_in_store(self) -> None:
        """The file appears only once it has its permissions and takes connections."""
        draft = self._folder.subfolder(RUN) / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
        listening = socket.socket(socket.AF_UNIX)
        try:
            with channel.short_path(draft) as path:
                listening.bind(path)
            self._folder.adopt(draft)
            listening.listen(socket.SOMAXCONN)
            draft.replace(self._path)
            self._file = self._path.stat()
        except OSError:
            listening.close()
            draft.unlink(missing_ok=True)
            raise
        self.socket.close()
        self.socket = listening

    def _is_lost(self) -> bool:
        """Restoring the folder from a backup removes or replaces the file."""
        if self._file is None or not self._folder.is_whole():
            return False
        with suppress(FileNotFoundError):
            return not os.path.samestat(self._path.stat(), self._file)
        return True

    def _reply(self, data: bytes) -> dict[str, object]:
        try:
            return {"value": self._answer(msgspec.msgpack.decode(data, type=Message))}
        except PrefixStoreError as refusal:
            return {"value": None, "error": str(refusal)}
        except Exception as fault:
            log.error("prefixstore: the engine's socket could not answer. %s", to_report(fault))
            return {"value": None, "error": "The engine had an internal error. See its log."}
