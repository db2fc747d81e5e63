"""Lets the hosts of a job agree on a decision that each makes while it traces a program."""

from concurrent.futures import ThreadPoolExecutor

import jax
from jax._src.distributed import global_state  # JAX has no public key-value store

from kvlab.errors import KvlabError
from kvlab.parallel import hosts

# How long to wait for a host. Without a mesh over all hosts, a program may be this host's alone.
_SHARED_WAIT_MS, _LOCAL_WAIT_MS = 1_800_000, 60_000
_votes: dict[str, dict[int, str]] = {}  # by question and host; "" is no objection
_absent: set[int] = set()  # hosts that did not trace an earlier program of this one's


def first_objection(question: str, objection: str | None) -> str | None:
    """Publishes this host's objection, if it has one, and returns the first of any host's."""
    if jax.process_count() == 1:
        return objection
    is_shared = jax.sharding.get_abstract_mesh().size == jax.device_count()
    if hosts.is_joined():
        _exchange(question, objection or "", is_shared)
    elif is_shared and question not in _votes:  # a TPU pod can compute without having joined
        with ThreadPoolExecutor(1) as untraced:  # this thread would only trace the collective
            gathered = untraced.submit(hosts.gather, objection or "")
        _votes[question] = dict(enumerate(gathered.result()))
    votes = sorted(_votes.get(question, {}).items())
    return next((f"on host {host}, {vote}" for host, vote in votes if vote), objection)


def _exchange(question: str, vote: str, is_shared: bool) -> None:
    """Collects the missing votes. Unlike a collective, it cannot hang a host that asks alone."""
    store, key, own = global_state.client, f"kvlab/votes/{question}", jax.process_index()
    assert store is not None
    if question not in _votes:
        store.key_value_set(f"{key}/{own}", vote, allow_overwrite=True)  # two threads may ask
    votes = _votes.setdefault(question, {own: vote})
    for host in sorted(set(range(jax.process_count())) - votes.keys()):
        wait = _SHARED_WAIT_MS if is_shared else 10 if host in _absent else _LOCAL_WAIT_MS
        try:
            votes[host] = store.blocking_key_value_get(f"{key}/{host}", wait)
        except jax.errors.JaxRuntimeError as error:
            if is_shared:
                raise KvlabError(
                    f"Host {host} did not say which kernels work on it. See its log. Under a mesh "
                    "over all hosts, every host must trace the same functions."
                ) from error
            _absent.update(range(host, jax.process_count()))
