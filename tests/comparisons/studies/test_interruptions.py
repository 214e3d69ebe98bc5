"""Ctrl-C, a full disk, a damaged checkpoint and dying workers each end promptly, and lose no fit."""

import json
import logging
import os
import pickle
import signal
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesmodels as bm

run = partial(bm.study, progressbar=False, random_seed=1)
DATA = {k: k / 100 for k in range(120)}
FEW = {k: DATA[k] for k in range(8)}
ODD_ONE = 110  # late enough to be in a batch with others
LOCAL = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "threads_per_worker": 1,
    "silence_logs": logging.CRITICAL,
}
PROMPTLY = 10  # seconds, where the fit that is running would take 30


def plain(y):
    with pm.Model() as model:
        pm.Normal("y", observed=y)
    return model


def assert_right(study, data):
    np.testing.assert_allclose(study.log_z.loc[list(data), "m"], stats.norm.logpdf(list(data.values())))


def saved_subjects(path):
    return {int(json.loads(line)["subject"]) for line in path.read_text().splitlines()[1:]}


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=2, **LOCAL) as cluster, distributed.Client(cluster) as client:
        yield client


def test_a_fit_that_always_kills_its_dask_worker_kills_two(client, tmp_path):
    def fatal(y):
        if y == DATA[ODD_ONE]:
            (tmp_path / str(os.getpid())).touch()
            os._exit(1)
        return plain(y)

    with pytest.warns(bm.TrustWarning, match=f"1 of 120 fits failed: subject {ODD_ONE} under m .its worker died"):
        study = run({"m": fatal}, DATA, scheduler=client)
    assert len(list(tmp_path.iterdir())) == 2  # once among others, and once alone to be sure
    assert_right(study, {k: y for k, y in DATA.items() if k != ODD_ONE})


def test_the_plan_does_not_travel_with_the_tasks(client, monkeypatch):
    ballast, sizes, submit = np.arange(100_000.0), [], client.submit

    def measured(function, *args, **options):
        sizes.append(len(pickle.dumps((function, args))))
        return submit(function, *args, **options)

    monkeypatch.setattr(client, "submit", measured)
    assert_right(run({"m": lambda y: plain(y + ballast[0])}, FEW, scheduler=client), FEW)
    assert 0 < sum(sizes) < ballast.nbytes / 10
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not [name for names in plugins.values() for name in names if name.startswith("bayesmodels")]


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("where", ["one core", "two cores", "dask"])
def test_ctrl_c_ends_promptly_and_keeps_every_finished_fit(where, tmp_path, request):
    options = {"scheduler": request.getfixturevalue("client")} if where == "dask" else {"cores": 1 + ("two" in where)}
    begun, sent, released, parent = tmp_path / "begun", tmp_path / "sent", tmp_path / "released", os.getpid()

    def slow_once(y):
        if y == DATA[ODD_ONE]:
            time.sleep(1)  # in which any other worker ends what it has begun
            sent.write_text(f"{time.time()}\n{begun.read_text()}")
            os.kill(parent, signal.SIGINT)
            for _ in range(300):
                time.sleep(0 if released.exists() else 0.1)
        elif y:
            with begun.open("a") as log:
                log.write(f"{os.getpid()} {round(100 * y)}\n")
        return plain(y)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    request.addfinalizer(released.touch)
    with pytest.raises(KeyboardInterrupt):
        run({"m": slow_once}, DATA, checkpoint=tmp_path / "fits.jsonl", **options)
    moment, *lines = sent.read_text().splitlines()
    assert time.time() - float(moment) < PROMPTLY
    processes, finished = zip(*(map(int, line.split()) for line in lines), strict=True)
    assert set(finished) <= saved_subjects(tmp_path / "fits.jsonl")
    if where == "two cores":
        for process in set(processes):
            with pytest.raises(ProcessLookupError):
                os.kill(process, 0)
    resumed = run({"m": plain}, DATA, checkpoint=tmp_path / "fits.jsonl", cores=1)
    assert resumed.reused >= len(finished)
    assert_right(resumed, DATA)


def test_a_study_ends_when_no_dask_worker_is_left(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("bayesmodels.comparisons.studies.cluster.PATIENCE_SECONDS", 1.0)

    def retiring(y):
        if y == DATA[5]:
            worker = distributed.get_worker()
            worker.loop.add_callback(worker.close, executor_wait=False)
            time.sleep(0.5)
        return plain(y)

    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **LOCAL) as cluster:
        with pytest.warns(bm.TrustWarning, match="has had no worker for 1 s"):
            study = run({"m": retiring}, FEW, scheduler=cluster, checkpoint=tmp_path / "fits.jsonl")
        with pytest.raises(bm.ModelError, match=r"Every fit failed.*wait_for_workers"):
            run({"m": plain}, FEW, scheduler=cluster)
    assert 5 in study.failures["subject"].tolist()
    assert saved_subjects(tmp_path / "fits.jsonl") == set(FEW) - set(study.failures["subject"])


def test_a_study_says_that_it_waits_for_paused_workers(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("bayesmodels.comparisons.studies.cluster.PATIENCE_SECONDS", 0.5)
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", memory_limit=0, **LOCAL) as cluster:
        worker = cluster.workers[0]
        worker.loop.add_callback(setattr, worker, "status", distributed.Status.paused)
        worker.loop.add_callback(worker.loop.call_later, 3, setattr, worker, "status", distributed.Status.running)
        with pytest.warns(UserWarning, match="paused every worker"):
            assert_right(run({"m": plain}, FEW, scheduler=cluster), FEW)


@contextmanager
def room_for(size):
    """No file may grow beyond ``size`` bytes, until the function that this gives is called."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    make_room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, before)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield make_room
    finally:
        make_room()


@pytest.mark.parametrize("is_freed", [False, True])
def test_a_study_finishes_on_a_full_disk(is_freed, tmp_path):
    again = partial(run, trials=FEW, cores=1, checkpoint=tmp_path / "fits.jsonl")
    run({"m": plain}, FEW, cores=1, checkpoint=tmp_path / "whole.jsonl")

    def freeing(y):
        if is_freed and y == DATA[7]:
            make_room()
        return plain(y)

    size = (tmp_path / "whole.jsonl").stat().st_size * 7 // 16  # of three and a half fits
    with room_for(size) as make_room, pytest.warns(UserWarning, match="cannot be written") as caught:
        study = again({"m": freeing})
    assert len(caught) == 1
    assert_right(study, FEW)
    assert [again({"m": plain}).reused for _ in range(2)] == [8 if is_freed else 3, 8]


def test_a_disk_that_is_full_from_the_start_is_named_and_the_file_serves_later(tmp_path):
    again = partial(run, {"m": plain}, FEW, cores=1, checkpoint=tmp_path / "fits.jsonl")
    with room_for(10), pytest.raises(OSError, match=r"fits.jsonl cannot be written.*Make room"):
        again()
    assert [again().reused for _ in range(2)] == [0, 8]


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line.replace(b'"log_z": -0.9', b'"log_z": -7.9'),  # which is still good JSON
        lambda line: line[:40] + b"\0\xff" * 9 + line[58:],
        lambda line: line[: len(line) // 2],
        lambda line: b"[1]",
        lambda line: line.rpartition(b', "crc32"')[0].replace(b"SubjectFit", b"SubjectFat") + b"}",
    ],
)
def test_a_damaged_line_is_fitted_again(damage, tmp_path):
    path = tmp_path / "fits.jsonl"
    run({"m": plain}, FEW, cores=1, checkpoint=path)
    lines = path.read_bytes().split(b"\n")
    lines[3] = damage(lines[3])
    lines[4] = lines[4].rpartition(b', "crc32"')[0] + b"}"  # an older line, which has no checksum
    path.write_bytes(b"\n".join(lines))
    study = run({"m": plain}, FEW, cores=1, checkpoint=path)
    assert study.reused == 7
    assert_right(study, FEW)
