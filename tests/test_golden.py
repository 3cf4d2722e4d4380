"""Files that a release wrote, which every later one must open. Never rewrite them.

For a new format version, add a folder with `python tests/test_golden.py FOLDER`.
"""

import json
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from catalog import assert_close, assert_same_bits, mixed_tree, train

import minopt

FOLDERS = sorted(Path(__file__).with_name("golden").glob("v*"))
SCHEDULE = minopt.warmup(minopt.cosine_decay(0.1, 10), 1)
GROUPS = {"a": minopt.lookahead(minopt.adam(SCHEDULE), 2), "b": minopt.frozen()}
LABELS = {name: "b" if name == "cube" else "a" for name in mixed_tree()}
OPT = minopt.accumulate(minopt.partition(GROUPS, LABELS), 2, skip=minopt.skip_not_finite)
PLAIN = minopt.adam(0.1)


def pytree_keys():
    """Orbax stores a state under these."""
    sizes = {"shared": jnp.ones(8192), "too": jnp.ones(2), "alone": jnp.ones(8193)}
    states = [OPT.init_fn(mixed_tree()), PLAIN.init_fn(sizes)]
    states += [PLAIN.init_fn([1.0] * 300), PLAIN.init_fn([jnp.ones(8192)] * 40)]
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(states)]


def write(folder):
    folder.mkdir()
    state = train(OPT, mixed_tree(), 5)
    minopt.save(folder / "checkpoint.npz", state, 5)
    (folder / "config.json").write_text(json.dumps(minopt.get_config(OPT), indent=1) + "\n")
    (folder / "keys.txt").write_text("\n".join(pytree_keys()) + "\n")
    unpacked = minopt.unpack_optimizer_state(train(PLAIN, mixed_tree(), 5))
    for name, value in {"state": state, "unpacked": unpacked, "triple": OPT}.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def test_there_is_a_folder_for_the_current_version():
    assert f"v{minopt.get_config(OPT)['version']}" in [folder.name for folder in FOLDERS]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_stored_files_open_and_resume(folder):
    assert minopt.from_config(json.loads((folder / "config.json").read_text())) == OPT
    assert unpickled(folder, "triple") == OPT
    assert (folder / "keys.txt").read_text().splitlines() == pytree_keys()
    pickled = unpickled(folder, "state")
    loaded, step = minopt.load(folder / "checkpoint.npz", jax.eval_shape(OPT.init_fn, mixed_tree()))
    assert_same_bits(minopt.state_dict(loaded), minopt.state_dict(pickled))
    packed = minopt.pack_optimizer_state(unpickled(folder, "unpacked"))
    for opt, state in ((OPT, loaded), (OPT, pickled), (PLAIN, packed)):
        resumed = train(opt, mixed_tree(), 8, state, step)
        assert_close(minopt.state_dict(resumed), minopt.state_dict(train(opt, mixed_tree(), 8)))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
