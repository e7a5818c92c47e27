"""Against a server on this machine."""

import functools
import hashlib
import http.server
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pooch
import pytest
import synthetic

from snn_rhythm_recipes.data.files import fetch
from snn_rhythm_recipes.data.splits import fingerprints
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.task import task_class
from snn_rhythm_recipes.tasks import dvs_gesture, gsc, mnist, ptb, shd
from snn_rhythm_recipes.training.evaluation import open_task


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the folder `served`, and lists what was asked for."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            running.requests.append(self.path)

    Path("served").mkdir()
    running = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served")
    )
    running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}/"
    threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield running
    running.shutdown()
    running.server_close()


def md5(name):
    return hashlib.md5(Path("served", name).read_bytes()).hexdigest()


def packed(name, kind, *members):
    Path(shutil.make_archive("archive", kind, "data", *members)).rename(f"served/{name}")
    return md5(name)


def serve(task, url, patch):
    """Put a synthetic dataset on the server, packed as the real one is."""
    Path("data").mkdir()
    if task == "dvs-gesture":
        for part, user in (("Train", 1), ("Train", 21), ("Test", 24)):
            synthetic.write_events(
                Path(f"data/ibmGesture{part}/user{user:02}_led/3.npy"), synthetic.moving_dot(0, user)
            )
        archives = dvs_gesture._ARCHIVES.items()
        patch(
            dvs_gesture,
            "_ARCHIVES",
            {name: (n, packed(n, "gztar", name.partition(".")[0])) for name, (n, _) in archives},
        )
        return patch(dvs_gesture, "_SOURCE", url)
    synthetic.MAKERS[task](Path("data"))
    if task == "shd":
        patch(shd, "_MD5", {name: packed(name, "zip", name.removesuffix(".zip")) for name in shd._MD5})
        return patch(shd, "_SOURCE", url)
    if task == "gsc":
        patch(gsc, "_ARCHIVE_MD5", packed("commands.tar.gz", "gztar"))
        return patch(gsc, "_ARCHIVE", url + "commands.tar.gz")
    shutil.copytree("data", "served", dirs_exist_ok=True)
    if task == "ptb":
        patch(ptb, "_FILES", {split: (name, md5(name)) for split, (name, _) in ptb._FILES.items()})
        return patch(ptb, "_SOURCE", url)
    patch(mnist, "_MD5", {name: md5(name) for name in mnist._MD5})
    return patch(mnist, "_MIRROR", url)


@pytest.mark.parametrize("task", ["psmnist", "shd", "dvs-gesture", "gsc", "ptb"])
def test_a_download_reads_as_its_source_and_is_not_repeated(task, server, monkeypatch):
    def opened(folder, download):
        return fingerprints(open_task(resolve(task, {"data_dir": folder}), download)[1])

    serve(task, server.url, monkeypatch.setattr)
    assert opened("fetched", True) == opened("fetched", True) == opened("data", False)
    assert sorted(server.requests) == sorted(f"/{path.name}" for path in Path("served").iterdir())


@pytest.mark.parametrize(
    ("task", "wanted"),
    [
        (
            "dvs-gesture",
            {
                "https://api.figshare.com/v2/file/download/38022171": "md5:3a8f0d4120a166bac7591f77409cb105",
                "https://api.figshare.com/v2/file/download/38020584": "md5:56070e45dadaa85fff82e0fbfbc06de5",
            },
        ),
        (
            "shd",
            {
                "https://zenkelab.org/datasets/shd_train.h5.zip": "md5:f3252aeb598ac776c1b526422d90eecb",
                "https://zenkelab.org/datasets/shd_test.h5.zip": "md5:1503a5064faa34311c398fb0a1ed0a6f",
            },
        ),
    ],
)
def test_the_published_addresses_and_checksums_are_asked_for(task, wanted, monkeypatch):
    """Nothing is fetched. tonic's address for the gestures, on another of figshare's hosts, is out of service."""
    asked = {}
    monkeypatch.setattr(pooch, "retrieve", lambda url, checksum, *_, **__: asked.update({url: checksum}))
    for unpacker in (pooch.Unzip, pooch.Untar):
        monkeypatch.setattr(unpacker, "__call__", lambda *_: None)
    task_class(task)(resolve(task, {})).download(Path("fetched"))
    assert asked == wanted


@pytest.mark.parametrize(("name", "cause"), [("file", "does not match"), ("absent", "404")])
def test_a_bad_download_is_named_and_not_kept(server, name, cause):
    Path("served/file").write_text("<html>Log in first</html>")
    with pytest.raises(RecipeError, match=f"could not download {server.url}{name}: .*{cause}"):
        fetch(server.url + name, "0" * 32, Path("fetched"))
    assert not list(Path("fetched").glob("[!.]*"))


def test_of_several_ranks_one_downloads_and_the_others_wait(server, dataset):
    content, ranks = (dataset("shd") / "shd_test.h5").read_bytes(), threading.Barrier(4)
    digest = packed("shd.zip", "zip")

    def rank(_):
        ranks.wait()
        fetch(server.url + "shd.zip", digest, Path("fetched"), unpack=True)
        return Path("fetched/shd_test.h5").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rank, range(4))) == [content] * 4
    assert server.requests == ["/shd.zip"]


def test_unpacking_that_was_cut_short_is_done_again(server, dataset, monkeypatch):
    content = (dataset("shd") / "shd_test.h5").read_bytes()
    command = functools.partial(fetch, server.url + "shd.zip", packed("shd.zip", "zip"), Path("fetched"), unpack=True)

    def stopped(*_):
        for part in ("train", "test"):
            Path(f"fetched/shd_{part}.h5").write_bytes(content[:99])
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RecipeError, match="No space"):
        patch.setattr(pooch.Unzip, "_extract_file", stopped)
        command()
    command()
    assert Path("fetched/shd_test.h5").read_bytes() == content
