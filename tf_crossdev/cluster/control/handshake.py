"""The three messages by which both ends of a connection prove a key without sending it.

    server: a greeting, with the job's public id and a nonce
    client: a nonce, and its proof
    server: its proof, or a refusal

A proof is an HMAC of its maker's role and both nonces, so it can be neither replayed nor
reflected. The client goes first, so a stranger who calls learns nothing about the key.
"""

import hashlib
import hmac
import secrets
from multiprocessing import AuthenticationError
from typing import NamedTuple

_MAGIC = b"tf_crossdev/1\r\n\0"
_BYTES = 32  # Of an id, a nonce and a proof.

GREETING_BYTES = RESPONSE_BYTES = len(_MAGIC) + 2 * _BYTES
PROOF_BYTES = _BYTES
REFUSAL = bytes(_BYTES)


class SessionKeys(NamedTuple):
    """The proofs and message keys that one end derives from both nonces."""

    own_proof: bytes
    expected_proof: bytes
    sending_key: bytes
    receiving_key: bytes

    def accepts(self, proof: bytes) -> bool:
        return hmac.compare_digest(proof, self.expected_proof)


def new_greeting(job: str) -> bytes:
    return _MAGIC + _id_of(job) + secrets.token_bytes(_BYTES)


def is_of_job(greeting: bytes, job: str) -> bool:
    """Returns whether the server claims to belong to that job. The claim is not authenticated."""
    return greeting.startswith(_MAGIC + _id_of(job))


def respond(key: str, greeting: bytes) -> tuple[bytes, SessionKeys]:
    """Returns the client's response and session."""
    _require_our_protocol(greeting)
    nonce = secrets.token_bytes(_BYTES)
    session = _session(key, greeting + nonce, b"client", b"server")
    return _MAGIC + nonce + session.own_proof, session


def verify(key: str, greeting: bytes, response: bytes) -> SessionKeys:
    """Returns the server's session, if the client has proved the key."""
    _require_our_protocol(response)
    nonce, proof = response[len(_MAGIC) : -_BYTES], response[-_BYTES:]
    session = _session(key, greeting + nonce, b"server", b"client")
    if not session.accepts(proof):
        raise AuthenticationError("it has another key")
    return session


def _require_our_protocol(message: bytes) -> None:
    if len(message) != GREETING_BYTES or not message.startswith(_MAGIC):
        raise ValueError("it is another program, or another version of tf_crossdev")


def _id_of(job: str) -> bytes:
    return hashlib.sha256(job.encode()).digest()


def _session(key: str, nonces: bytes, own_role: bytes, other_role: bytes) -> SessionKeys:
    return SessionKeys._make(
        hmac.digest(key.encode(), use + role + nonces, "sha256")
        for use in (b"proof of ", b"messages of ")
        for role in (own_role, other_role)
    )
