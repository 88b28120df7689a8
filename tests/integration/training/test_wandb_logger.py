"""W&B's real client, against a fake server on loopback."""

import gzip
import json
import re
import signal
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import wandb
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

import voxlens
from voxlens.callbacks import SVCCA
from voxlens.callbacks.live import panels
from voxlens.core.measures import Measure, Series, save_measures
from voxlens.core.metrics import MetricsFile, read_metrics
from voxlens.training.wandb_logger import SafeWandbLogger, is_logged_in

STEP = "trainer/global_step"
SIMILARITY = Measure(
    "mine", "SVCCA", kind="similarity", by_layer=True, controls=(Series("seed", "Unrelated"),)
)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if self.server.down:
            self.server.closing.wait()  # It takes the request, and never answers.
            return
        reply = json.dumps(self.server.handle_post(self.path, body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST  # noqa: N815 (http.server's naming)

    def log_message(self, *arguments):
        pass


class FakeServer(ThreadingHTTPServer):
    """Keeps entry run's rows, files and settings. It stores no artifacts."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.down, self.closing = f"http://127.0.0.1:{self.server_port}", False, threading.Event()
        self.rows, self.runs, self.files = defaultdict(dict), defaultdict(dict), {}
        self.exit_codes = []

    def handle_post(self, path, body):
        if path.startswith("/upload/"):
            self.files[path] = body
            return {}
        request = json.loads(body)
        if path.endswith("/file_stream"):
            if "exitcode" in request:
                self.exit_codes.append(request["exitcode"])
            chunk = request.get("files", {}).get("wandb-history.jsonl", {"content": [], "offset": 0})
            self.rows[path.split("/")[-2]].update(enumerate(chunk["content"], chunk["offset"]))
            return {"exitcode": None, "limits": {}}
        operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
        return {"data": self.handle_graphql(operation, request.get("variables") or {})}

    def handle_graphql(self, operation, variables):
        project = {"id": "p", "name": "voxlens", "entity": {"id": "e", "name": "me"}}
        name = variables.get("name") or variables.get("id")
        if operation == "UpsertBucket":
            self.runs[name] |= {key: value for key, value in variables.items() if value}
            return {
                "upsertBucket": {"bucket": {"id": name, "name": name, "project": project}, "inserted": True}
            }
        if operation == "RunResumeStatus":
            rows = list(self.rows[name].values())
            counts = {"historyLineCount": len(rows), "logLineCount": 0, "eventsLineCount": 0}
            tails = {"historyTail": json.dumps(rows[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
            run = {"id": name, "name": name, "config": "{}", "wandbConfig": '{"t": 1}', **counts, **tails}
            return {"model": project | {"bucket": run if rows else None}}
        if operation == "CreateRunFiles":
            files = [
                {"name": entry, "uploadUrl": f"{self.url}/upload/{entry}"} for entry in variables["files"]
            ]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":  # As for one that the server has already.
            return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
        if "Viewer" in operation:
            return {"viewer": {"id": "u", "entity": "me", "username": "me", "teams": {"edges": []}}}
        return {"project": None}

    def get_curve(self, key):
        (rows,) = filter(None, self.rows.values())
        return {row[STEP]: row[key] for row in map(json.loads, list(rows.values())) if key in row}

    def get_chart(self, name):
        """Return the last table of a chart, as {line: {x: y}}."""
        *_, table = self.get_curve(f"Custom Chart Tables/layers/{name}_table").values()
        (content,) = (
            body
            for path, body in self.files.items()
            if table["sha256"][:20] in path and f"{name}_table" in path
        )
        lines = defaultdict(dict)
        for x, line, y in json.loads(content)["data"]:
            lines[line][x] = y
        return lines

    def get_hidden_keys(self):
        """Return the keys with no panel. Fields are numbered: 1 is the name, and 6 the options."""
        (run,) = self.runs.values()
        return {
            entry["1"]
            for entry in json.loads(run["config"])["_wandb"]["value"]["m"]
            if 2 in entry.get("6", ())
        }


@pytest.fixture
def server(monkeypatch):
    """The client is logged in to this server, and talks to no other."""
    with FakeServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.delenv("WANDB_MODE")
        for name, value in {
            "BASE_URL": server.url,
            "API_KEY": "0" * 40,
            "ERROR_REPORTING": "false",
            "SILENT": "true",
            "DISABLE_GIT": "true",
            "X_DISABLE_MACHINE_INFO": "true",
            "X_DISABLE_META": "true",
            "X_DISABLE_STATS": "true",
            "X_FILE_STREAM_TRANSMIT_INTERVAL": "1",
        }.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        wandb.teardown()
        yield server
        server.down = False
        server.closing.set()
        wandb.teardown()
        server.shutdown()


def make_logger(run_directory, **options):
    logger = SafeWandbLogger(**options)
    logger.run_directory, logger.config = run_directory, {}
    return logger


def log_similarity(logger, step):
    """Log one point of a layer-wise measure, as a callback does."""
    metrics = {"mine/A": 1 - step / 10, "mine/B": 1 - step / 5, "seed/A": 0.25, "seed/B": 0.125}
    panels.update_panels([logger], [SIMILARITY], metrics, step, logger.run_directory)
    logger.log_metrics(metrics, step)
    MetricsFile(logger.run_directory).append(step, metrics)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_curves_and_charts_arrive_during_the_run_and_a_resumed_run_appends(server, tmp_path):
    save_measures(tmp_path, [Measure("val/mcd", "MCD", baselines=(Series("val/copy", "Source"),))])
    first = make_logger(tmp_path)
    log_similarity(first, 0)
    first.log_metrics({"val/mcd": 8.0, "val/copy": 9.0}, 0)
    wait_until(
        lambda: any(
            "layers/mine" in row for rows in list(server.rows.values()) for row in list(rows.values())
        )
    )
    first.finalize("success")
    log_similarity(second := make_logger(tmp_path), 1)
    second.log_metrics({"val/mcd": 7.0, "val/copy": 9.0}, 1)
    second.finalize("success")
    assert server.get_curve("mine/A") == {0: 1, 1: 0.9}
    assert server.get_curve("val/mcd") == {0: 8, 1: 7}
    assert server.get_chart("mine") == {"SVCCA": {1: 0.9, 2: 0.8}, "Unrelated": {1: 0.25, 2: 0.125}}
    assert server.get_chart("mine_by_step") == {"A": {0: 1, 1: 0.9}, "B": {0: 1, 1: 0.8}}
    assert server.get_hidden_keys() == {STEP, "mine/A", "mine/B", "seed/A", "seed/B", "val/copy"}


def test_a_sweeps_run_is_joined_by_rank_0_alone(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    for rank in (1, 0):
        monkeypatch.setattr(rank_zero_only, "rank", rank)
        logger = make_logger(tmp_path)
        logger.experiment.log({"own": rank, STEP: rank})
        logger.log_metrics({"loss": rank}, rank)
        logger.finalize("success")
    assert server.runs["chosen"]["sweep"] == "sweep1"
    assert server.get_curve("loss") == server.get_curve("own") == {0: 0}


def test_a_server_that_is_down_leaves_an_offline_run_that_may_be_resumed(
    server, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    caplog.set_level("INFO", "voxlens")
    server.down = True
    log_similarity(logger := make_logger(tmp_path), 0)
    assert logger.run.offline
    assert logger.run.settings.resume == "allow"
    logger.finalize("success")
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"mine/A" in file.read_bytes()
    assert "kept offline" in caplog.text
    assert "wandb sync" in caplog.text


def test_a_server_that_stops_responding_blocks_neither_a_step_nor_the_end(
    server, tmp_path, monkeypatch, caplog
):
    """The server answers nothing until this test is over, so a call that waited would never return."""
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    monkeypatch.setattr(panels, "TIMEOUT_SECONDS", 0.1)
    logger = make_logger(tmp_path)
    assert not logger.experiment.offline
    server.down = True
    for step in range(3):
        log_similarity(logger, step)
    logger.finalize("success")
    (file,) = tmp_path.glob("wandb/run-*/*.wandb")
    assert file.read_bytes().count(b"mine/A") >= 3
    assert "To upload the rest" in caplog.text


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(6, 4), torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.second(self.first(x).tanh())

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def test_the_callbacks_give_their_charts_to_a_users_own_logger(server, tmp_path):
    batches = list(torch.randn(4, 8, 50, 6, generator=torch.Generator().manual_seed(0)))
    callback = SVCCA(every=2, layers=["first", "second"], data=batches, unit_axis=-1, out=tmp_path)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    logger = WandbLogger(save_dir=tmp_path)
    Trainer(max_steps=2, logger=logger, callbacks=[callback], **quiet).fit(Regression(), iter(batches))
    logger.experiment.finish()
    assert server.get_chart("svcca_by_step")["first"] == pytest.approx(read_metrics(tmp_path)["svcca/first"])
    assert {"svcca/first", "cka/second"} <= server.get_hidden_keys()


class StoppedRegression(Regression):
    def on_train_batch_end(self, *arguments):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("uses_wandb_logger", [False, True])
def test_a_cleanly_stopped_run_is_finished(uses_wandb_logger, server, disable_report, tmp_path):
    trainer = {"max_steps": 3, "logger": WandbLogger(save_dir=tmp_path) if uses_wandb_logger else None}
    options = {"trainer": trainer, "svcca": {"every": 0}, "probes": {"every": 0}, "out": tmp_path / "run"}
    with pytest.raises(SystemExit, match="143"):
        voxlens.fit(StoppedRegression, data=torch.utils.data.DataLoader(torch.ones(4, 6)), **options)
    assert server.exit_codes == [0]


@pytest.mark.usefixtures("limit_analyses")
def test_without_a_login_a_fit_is_kept_offline_and_audio_goes_only_if_asked(
    server, run_cli, make_fit_arguments, disable_report, tmp_path, monkeypatch
):
    monkeypatch.delenv("WANDB_API_KEY")
    run_cli("fit", *make_fit_arguments("mlp", 2), "--probes.every=0", "--out", tmp_path)
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"svcca/H2" in file.read_bytes()
    assert list(file.parent.rglob("svcca_by_step_table*"))
    assert not list(tmp_path.glob("wandb/**/*.wav"))
    run_cli("fit", "--resume", tmp_path, "--trainer.max_steps=4", "--wandb.audio=true")
    assert {path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {file.name}
    assert list(tmp_path.glob("wandb/**/*.wav"))
    assert not server.runs


def test_a_stored_login_is_detected_without_a_request_or_prompt(server, monkeypatch, tmp_path):
    """This fails if the private name in wandb_private.py is gone."""
    monkeypatch.delenv("WANDB_API_KEY")
    assert not is_logged_in()
    (tmp_path / "netrc").write_text(f"machine {server.url[7:]}\n  login user\n  password {'0' * 40}\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert is_logged_in()
