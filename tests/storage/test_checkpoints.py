import errno
import io
import json
import os
import re
import stat
import struct
import sys
import time
import tracemalloc
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalog import ALL, assert_same_bits, finish, mixed_tree, python, small_tree, train

import minopt

PARAMS = small_tree()
ADAM = minopt.adam(0.1)


@pytest.fixture
def saved(tmp_path):
    minopt.save(tmp_path / "run", train(ADAM, PARAMS, 1), 1)
    return tmp_path / "run"


def resume(folder, *names):
    for name in names:
        opt, params, file = ALL[name](minopt.cosine_decay(0.1, 9)), mixed_tree(), f"{folder}/{name}"
        state, step = minopt.load(file, jax.eval_shape(opt.init_fn, params))
        minopt.save(file, train(opt, params, 6, state, step), 6)


@pytest.mark.parametrize("part", range(4))
@pytest.mark.sampled(1)
def test_a_resumed_run_is_the_same_bit_for_bit(part, tmp_path):
    ends, names = {}, list(ALL)[part::4]
    elsewhere = {"adam", "changing", "compact", "per_matrix", "prodigy", "recipe", "soap"}
    for name in names:
        opt = ALL[name](minopt.cosine_decay(0.1, 9))
        state = train(opt, mixed_tree(), 3)  # In the middle of an accumulation window.
        minopt.save(tmp_path / name, state, 3)
        ends[name] = train(opt, mixed_tree(), 6, state, 3)
        if name not in elsewhere:
            resume(tmp_path, name)
    # A new process compiles them again.
    finish(python(__file__, "resume", tmp_path, *elsewhere.intersection(names)))
    for name, end in ends.items():
        assert_same_bits(minopt.load(tmp_path / name, end)[0], end)


def test_a_file_does_not_depend_on_shared_buffers(tmp_path):
    shared = minopt.lookahead(ADAM)
    for writer, reader in [(shared, minopt.unfused(shared)), (minopt.unfused(shared), shared)]:
        state, like = train(writer, mixed_tree(), 1), reader.init_fn(mixed_tree())
        minopt.save(str(tmp_path / "run"), state, jnp.int32(1))
        loaded, step = minopt.load(str(tmp_path / "run"), like)
        assert step == 1 and jax.tree.structure(loaded) == jax.tree.structure(like)
        assert_same_bits(minopt.state_dict(loaded), minopt.state_dict(state))


def test_odd_keys_never_collide_and_numpy_opens_the_file(tmp_path):
    keys = ["a/b", "a.b", "é", "e\u0301", "1", "a']['b", "../x", "\\", "\0", ""]
    params = {key: float(n) for n, key in enumerate(keys)} | {
        "a": {"b": 20.0},
        "h": jnp.bfloat16(3),
    }
    opt, file = minopt.adamw(0.1, mu_dtype="bfloat16"), tmp_path / "ré.sumé"
    state = train(opt, params, 1)
    minopt.save(file, state, 0)
    assert os.listdir(tmp_path) == [file.name]
    assert_same_bits(minopt.load(file, state)[0], state)
    with np.load(file) as arrays:
        assert json.loads(arrays["manifest"].item())["optimizer"] == "adamw"
        assert arrays["['é']/adamw/params"] == opt.params_fn(state)["é"]
        assert len(arrays) == 3 * len(params) + 3
        assert_same_bits(minopt.load_state_dict(opt.init_fn(params), arrays), state)
    with pytest.raises(ValueError, match=r"\['1'\]"):
        minopt.load_state_dict(opt.init_fn({1: 0.0}), minopt.state_dict(opt.init_fn({"1": 0.0})))


@pytest.mark.parametrize(
    ("opt", "params", "message"),
    [
        (
            ADAM,
            {k.replace("w", "z"): x for k, x in PARAMS.items()},
            r"(?s)missing: \['z'\].*unexpected: \['w'\]",
        ),
        (
            ADAM,
            PARAMS | {"w": jnp.ones(9)},
            r"\['w'\]/adam/m is float32\[3, 3\], expected float32\[9\]",
        ),
        (ADAM, PARAMS | {"s": jnp.bfloat16(1)}, r"\['s'\]:bfloat16"),
        (ADAM, PARAMS | {"s": 1j}, "complex64"),
        (minopt.adagrad(0.1), PARAMS, "adagrad"),
        (minopt.clipped(ADAM, value=1), PARAMS, "clipped"),
    ],
)
def test_another_model_or_rule_is_refused(saved, opt, params, message):
    with pytest.raises(ValueError, match=message):
        minopt.load(saved, opt.init_fn(params))
    with pytest.raises(ValueError, match=message):
        minopt.load_state_dict(opt.init_fn(params), minopt.state_dict(ADAM.init_fn(PARAMS)))


def test_damage_anywhere_is_refused_or_changes_nothing(saved):
    whole, like, rng = saved.read_bytes(), ADAM.init_fn(PARAMS), np.random.default_rng(0)
    want, refused = minopt.load(saved, like), 0
    damaged = [whole[:n] for n in rng.integers(len(whole), size=40)] + [whole + b"x", whole[:-1]]
    for n in [*rng.integers(len(whole), size=500), *range(-40, 40)]:
        damaged.append(bytearray(whole))
        damaged[-1][n] ^= 1 << rng.integers(8)
    for content in damaged:
        saved.write_bytes(content)
        try:
            assert_same_bits(minopt.load(saved, like), want)  # Such as a flip in a member's date.
            assert len(content) >= len(whole)
        except ValueError as error:
            assert re.match("cannot load .*run: it", str(error))
            refused += 1
    assert refused > 0.75 * len(damaged)


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("load ran code from the file",)


def npz(compressed=False, **arrays):
    stream = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(stream, **arrays)
    return stream.getvalue()


def manifest(**fields):
    return np.array(json.dumps({"format": "minopt checkpoint"} | fields).encode())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"step,loss\n", "no minopt checkpoint"),
        (lambda: npz(x=np.ones(2))[:-30], "truncated"),
        (lambda: npz(x=np.ones(2)), "no minopt checkpoint"),
        (lambda: npz(manifest=np.array([Explosive()])), "damaged"),
        (lambda: npz(manifest=np.array(b"[" * 10**5)), "damaged"),
        (lambda: npz(manifest=manifest(version=4)), "version 4.*newer"),
        (lambda: npz(manifest=np.zeros(2**25 + 2000, "uint8")), "larger than the limit"),
        (lambda: npz(True, manifest=np.zeros(2**22)), "compressed"),
    ],
)
def test_foreign_files_are_refused_with_the_cause(saved, content, cause):
    saved.write_bytes(content())
    with pytest.raises(ValueError, match=f"run: .*{cause}"):
        minopt.load(saved, ADAM.init_fn(PARAMS))


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_saving_and_refusing_take_little_memory(saved):
    state = ADAM.init_fn([jnp.ones(2**20)] * 4)
    assert peak_bytes(lambda: minopt.save(saved, state, 0)) < 4 * 2**20
    like = ADAM.init_fn([jnp.ones(2)] * 4)
    assert peak_bytes(lambda: pytest.raises(ValueError, minopt.load, saved, like)) < 2**20


def test_a_huge_list_of_entries_is_refused_unread(saved):
    like, refused = ADAM.init_fn(PARAMS), "run: its list of entries is larger"

    def load():
        pytest.raises(ValueError, minopt.load, saved, like).match(refused)

    saved.write_bytes(npz(manifest=np.array(b'{"arrays": [' + b"[]," * 10**7 + b"[]]}")))
    assert peak_bytes(load) < 2**20


@pytest.mark.parametrize("comment", [b"", b"0123abcd", b"another comment"])
def test_a_huge_zip_directory_is_refused_unread(saved, comment):
    like, size = ADAM.init_fn(PARAMS), 3 * 2**30
    with saved.open("r+b") as file:  # What it passes over takes no room on the disk.
        file.seek(size)
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, size, 0, len(comment)) + comment)

    def load():
        pytest.raises(ValueError, minopt.load, saved, like).match("run: its list of entries")
        pytest.raises(ValueError, minopt.load_params, saved, ...).match("run: its list of entries")

    assert peak_bytes(load) < 2**20


def test_a_member_that_claims_a_huge_array_is_refused_unallocated(saved):
    like, name, header = ADAM.init_fn(PARAMS), "['w']/adam/m.npy", io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(saved) as archive:
        members = {n: archive.read(n) for n in archive.namelist()}
    with zipfile.ZipFile(saved, "w") as archive:
        for n, content in (members | {name: header.getvalue() + bytes(36)}).items():
            archive.writestr(n, content)
    refusal = "is not the float32"
    assert (
        peak_bytes(lambda: pytest.raises(ValueError, minopt.load, saved, like).match(refusal))
        < 2**20
    )


def test_a_huge_list_of_entries_opens_if_like_has_them(saved):
    state = ADAM.init_fn({f"{n:é>20000}": 1.0 for n in range(40)})
    minopt.save(saved, state, 10**300)
    assert zipfile.ZipFile(saved).getinfo("manifest.npy").file_size > 10 * 2**20
    assert minopt.load(saved, state) == (state, 10**300)


@pytest.mark.parametrize("broken", [(os, "fsync"), (os, "replace"), (zipfile.ZipFile, "open")])
def test_a_failed_save_keeps_the_old_file_and_leaves_no_litter(saved, monkeypatch, broken):
    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(*broken, fail)
    with pytest.raises(OSError, match="No space"):
        minopt.save(saved, ADAM.init_fn(PARAMS), 2)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == ["run"]


@pytest.mark.parametrize("mode", [0o444, 0o400, 0o555])
def test_a_read_only_file_is_not_replaced_even_by_root(saved, mode):
    link, before = saved.with_name("latest"), saved.read_bytes()
    link.symlink_to(saved)
    saved.chmod(mode)
    for path in (saved, link):
        with pytest.raises(PermissionError, match=f"{path.name}: it is read-only"):
            minopt.save(path, ADAM.init_fn(PARAMS), 0)
    assert saved.read_bytes() == before and sorted(os.listdir(saved.parent)) == ["latest", "run"]
    link.unlink()
    saved.chmod(mode | 0o200)
    assert_saves(saved)


@pytest.mark.parametrize("name", ["run.npz", ".run", "€" * 85], ids=["plain", "hidden", "longest"])
def test_the_draft_is_visible_and_named_after_its_checkpoint(tmp_path, monkeypatch, name):
    listings = []
    monkeypatch.setattr(os, "fsync", lambda _: listings.append(os.listdir(tmp_path)))
    assert_saves(tmp_path / name)
    [draft] = listings[0]
    assert draft.startswith(name.lstrip(".")[:70]) and draft.endswith(".tmp")


def test_a_tree_of_states_is_refused_with_the_recipe_for_it(saved):
    state = ADAM.init_fn(PARAMS)
    for tree in ({"a": state, "key": jax.random.key(0)}, (state, state), [state]):
        with pytest.raises(TypeError, match="One checkpoint of a whole run"):
            minopt.save(saved, tree, 0)


def test_save_and_load_name_what_to_do_with_a_state_in_another_form(saved):
    pair = minopt.load(saved, ADAM.init_fn(PARAMS))
    for call in (lambda: minopt.save(saved, pair, 0), lambda: minopt.load(saved, pair)):
        pytest.raises(TypeError, call).match("write state, i = ")
    pytest.raises(TypeError, minopt.load, saved, PARAMS).match("use load_params")


def test_loading_into_another_recipe_names_carry_over_which_does_it(saved):
    like = minopt.clipped(ADAM, value=1).init_fn(PARAMS)
    with pytest.raises(ValueError, match=r"(?s)not of clipped.*carry_over\(state, like\)"):
        minopt.load(saved, like)
    state, _ = minopt.load(saved, ADAM.init_fn(PARAMS))
    carried = minopt.carry_over(state, like)
    assert_same_bits(minopt.get_slot(carried, "v"), minopt.get_slot(state, "v"))


def test_the_file_then_its_folder_reach_the_disk(saved, monkeypatch):
    events, fsync = [], os.fsync
    like = ADAM.init_fn(PARAMS)
    monkeypatch.setattr(
        os, "fsync", lambda fd: (fsync(fd), events.append(minopt.load(saved, like)[1]))
    )
    minopt.save(saved, like, 2)
    assert events == [1, 2]


def test_links_and_permissions_survive(saved):
    saved.chmod(0o640)
    link = saved.with_name("latest")
    link.symlink_to(saved)
    minopt.save(link, ADAM.init_fn(PARAMS), 5)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
    assert minopt.load(saved, ADAM.init_fn(PARAMS))[1] == 5
    with pytest.raises(FileNotFoundError, match="no folder"):
        minopt.save(saved.parent / "missing" / "run", ADAM.init_fn(PARAMS), 0)


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def assert_saves(file):
    state = train(ADAM, PARAMS, 2)
    minopt.save(file, state, 2)
    assert minopt.load(file, state) == (state, 2) and os.listdir(file.parent) == [file.name]


def test_a_folder_may_refuse_to_sync_but_a_failing_disk_is_reported(saved, monkeypatch):
    for code in (errno.EINVAL, errno.ENOTSUP):
        monkeypatch.setattr(os, "fsync", lambda fd, code=code: is_folder(fd) and failing(code)())
        assert_saves(saved)
    monkeypatch.setattr(os, "fsync", lambda fd: is_folder(fd) and failing(errno.EIO)())
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        assert_saves(saved)


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_mount_may_refuse_permissions(saved, monkeypatch, code):
    saved.chmod(0o600)
    monkeypatch.setattr(os, "chmod", failing(code))
    assert_saves(saved)
    assert saved.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["ckpts/", "ckpts/.", "run/", "folder", "folder/", ""])
def test_a_folders_name_is_refused(saved, monkeypatch, name):
    monkeypatch.chdir(saved.parent)
    os.mkdir("folder")
    with pytest.raises(IsADirectoryError, match="names a folder.*run.npz"):
        minopt.save(name, ADAM.init_fn(PARAMS), 0)
    assert sorted(os.listdir()) == ["folder", "run"] and not os.listdir("folder")


def test_what_is_no_regular_file_is_left_alone(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    for name in ("pipe", "link"):
        with pytest.raises(FileExistsError, match="no regular file"):
            minopt.save(tmp_path / name, ADAM.init_fn(PARAMS), 0)
    assert (tmp_path / "link").is_fifo() and sorted(os.listdir(tmp_path)) == ["link", "pipe"]


def keep_saving(file):
    """Runs in a new process."""
    for step in range(10_000):
        minopt.save(file, ADAM.init_fn(np.full(2**20, step, "float32")), step)
        print(step, flush=True)


@pytest.mark.parametrize("delay", [0.002, 0.004, 0.027, 0.064])
@pytest.mark.sampled(1)
def test_a_killed_writer_leaves_the_last_good_file(delay, tmp_path):
    with python(__file__, "keep_saving", tmp_path / "run") as writer:
        assert writer.stdout.readline(), writer.stderr.read()
        time.sleep(delay)
        writer.kill()
    state, step = minopt.load(tmp_path / "run", ADAM.init_fn(jnp.zeros(2**20)))
    assert np.all(ADAM.params_fn(state) == step)


def test_a_file_loads_though_an_offset_in_it_spells_the_zips_last_mark(tmp_path):
    file, state = tmp_path / "run", minopt.sgd(1.0).init_fn({"w": jnp.zeros(25252429)})
    minopt.save(file, state, 1000)
    assert minopt.load(file, state)[1] == 1000
    with file.open("r+b") as stream:  # Earlier releases ended a file with a comment.
        stream.seek(-6, 2)
        assert stream.read(4) == b"PK\5\6"
        stream.write(b"\x08\x000123abcd")
    assert minopt.load(file, state)[1] == 1000
    assert minopt.load_params(file, minopt.sgd(1.0).params_fn(state))["w"].size == 25252429


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
