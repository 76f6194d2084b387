import json
import os
import random
import stat
import string
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import orchestrator
from orchestrator import masking
from orchestrator.launch.queue.entries import Needs, booked, queue_dir
from orchestrator.masking import masked, masked_code, masked_command, masked_file
from orchestrator.redact import redact_text
from orchestrator.sweeps.analysis.report.comparison_formats import FORMATS
from tests.support import QUICK, mlflow_client, mlflow_runs, write_experiment

NAMES = [
    "password",
    "db.password",
    "hf_token",
    "apiKey",
    "API_KEY",
    "aws_secret_access_key",
    "client-secret",
    "token",
    "WANDB_API_KEY",
    "PGPASSWORD",
    "MY_KEY",
    "GITHUB_TOKEN_2",
    "API_KEY_STAGING",
    "credentials",
    "api_keys",
    "api_key_prod",
    "password_db",
    "db_pw",
]
FORMS = ("{}={}", "--{}={}", "--{} {}", "export {}='{}'", "+{}: {}", '{{"{}": "{}"}}', "{} = '{}'")


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())


def made_up(rng):
    return "Z9" + "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(14, 40)))


def test_no_named_secret_survives_in_any_form():
    rng = random.Random(0)
    for name in NAMES:
        secret = made_up(rng)
        texts = [f"before {form.format(name, secret)} after" for form in FORMS]
        shown = masked([*texts, {name: secret}, {"a": [{name: [secret]}]}, [f"--{name}", secret]])
        assert secret not in repr(shown) + masked_command(f"run --{name} {secret}"), name
        assert all(text.startswith("before") and text.endswith("after") for text in shown[:7])


@pytest.mark.parametrize(
    "text",
    [
        *("curl -u me:@@ host", "curl -H 'Authorization: Token @@'", "wandb login @@"),
        *("password:\n  @@", "password: >-\n  @@", "api_key:\n  values: [@@]", "-password @@"),
        *("--password \\\n  @@", "api_key <- '@@'", "<password>@@</password>", "| token | @@ |"),
        *('{\\"password\\": \\"@@\\"}', "https://hooks.slack.com/services/T0/B0/@@"),
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.@@",
    ],
)
def test_a_secret_is_found_in_other_languages_and_layouts(text):
    assert "81xk2Lp0" not in masked(text.replace("@@", "Zq81xk2Lp0Zq81xk2Lp0"))


def test_a_name_may_be_the_word_before_or_the_key_above():
    secret = "Zq81xk2Lp0Zq81xk2Lp0"
    shown = masked([["--opts", "db.password", secret], {"token": {"value": secret}}])
    assert shown == [["--opts", "db.password", "***"], {"token": {"value": "***"}}]


@pytest.mark.parametrize(
    "line",
    [
        *('password: str = "@@"', 'api_key: Optional[str] = "@@"', 'PASSWORD = b"@@"'),
        *('PASSWORD = """@@"""', 'API_KEY = (\n    "@@"\n)', 'url = "https://@@@host"'),
        *('add_argument("--api-key", type=str, default="@@")', 'os.getenv("MY_KEY", "@@")'),
        *('connect("Server=a;Password=@@;")', 'os.system("tool --password @@")', "# token @@"),
    ],
)
def test_a_secret_is_found_in_any_usual_python(line):
    kept = 'token = Wav2Vec2Tokenizer\nnames = "HF_TOKEN", "AWS_S3_BUCKET_NAME"\n'
    source = kept + line.replace("@@", "Zq81xk2Lp0Zq81xk2Lp0", 1)
    shown = masked_code({"modules": {"a": {"files": {"a.py": source}}}})
    assert shown["modules"]["a"]["files"]["a.py"] == kept + line.replace("@@", "***", 1)


def test_source_code_loses_only_its_secret_literals():
    kept = "token = tokens[0]\ncache_key = 'Resnet_v2'\nurl = f'https://{user}:{word}@host'\n"
    source = kept + "PASSWORD = '{}'\ndatabase = 'postgresql://{}@host'\n"
    code = {"modules": {"a": {"files": {"a.py": source.replace("{}", "me:pw")}}}}
    assert masked_code(code)["modules"]["a"]["files"]["a.py"] == source.replace("{}", "***")


def test_ordinary_settings_stay(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setenv("PWD", os.getcwd())
    settings = {
        "tokenizer": "bert-base-uncased",
        "max_tokens": 512,
        "eos_token": "<|endoftext|>",
        "cls_token": True,
        "pooling_token": "first_token",
        "sort_key": "model.layers.1.nop",
        "n_pass": 2,
        "password_length": 12,
        "api_key_env": "OPENAI_API_KEY_2",
        "secret_name": "Production2024/Database",
        "google-auth": "2.30.0",
        "command": ["--token", "{token}", "hf_token=${HF_TOKEN}", "disabled", os.getcwd()],
        "address": "abfss://container@account.dfs.core.windows.net/data",
    }
    assert masked(settings) == settings
    assert redact_text("abfss://me:word@account") == "abfss://***@account"


APP = """
import os, sys, hydra, mlflow

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    if config.lr == 2:
        sys.exit(f"refused {os.environ['SERVICE_TOKEN']} {config.plain} {os.environ['OWN_KEY']}")
    mlflow.log_param("remark", os.environ["SERVICE_TOKEN"])
    mlflow.log_text(f"got {config.hf_token}", "said.txt")
    print("loss", config.lr)

main()
"""
LAYER = """
import torch
API_KEY = "%s"

class Same(torch.nn.Module):
    def forward(self, x):
        return x
"""


def test_planted_secrets_stay_in_private_files(tracked_cli, tmp_path, monkeypatch):
    cli, rng = tracked_cli, random.Random(1)
    kinds = "word swept flag hydra script diff variable expanded interpolated yaml code address"
    secret = {kind: made_up(rng) for kind in kinds.split()}
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@b"]
    Path("settings.env").write_text("KEY=\n")
    for words in (["init", "-q"], ["add", "settings.env"], ["commit", "-qm", "first"]):
        subprocess.run([*git, *words], check=True)
    Path("settings.env").write_text(f"KEY={secret['diff']}\n")
    Path("app.py").write_text(APP)
    app = {"lr": 1, "hf_token": 0, "api_key": 0, "plain": 0, "db": {"password": secret["hydra"]}}
    Path("app.yaml").write_text(json.dumps(app))
    script = f'export OWN_KEY={secret["script"]}\nshift 2\nexec {sys.executable} app.py "$@"'
    Path("run.sh").write_text(script)
    variables = {"SERVICE_TOKEN": "variable", "A_SECRET": "expanded", "MY_KEY": "interpolated"}
    for name, kind in variables.items():
        monkeypatch.setenv(name, secret[kind])

    sweep = cli(
        *("-m", "lr=1,2", f"api_key=choice({secret['swept']})", f"plain={secret['expanded']}"),
        *("launcher=local", "resources.cpus=1", "--metric", r"val_loss=loss (\S+)", "--json", "--"),
        *(
            "sh",
            "run.sh",
            "--password",
            secret["flag"],
            "{overrides}",
            f"hf_token={secret['word']}",
        ),
    ).json
    assert sweep["counts"] == {"finished": 1, "failed": 1}
    layers = "[{type: flatten}, {_target_: mine.Same}, {type: fc, nop: auto}]"
    text = f"vars: {{db: {{password: {secret['yaml']}}}}}\nmodel: {{layers: {layers}}}"
    mine = write_experiment(tmp_path, "mine", text)
    Path("configs/mine.py").write_text(LAYER % secret["code"])
    words = ["+vars.plain=${oc.env:MY_KEY}", f"+vars.url='https://me:{secret['address']}@host'"]
    run = cli.ok(*mine, *QUICK[1:4], "train.epochs=1", *words)

    # A later command has neither the variables nor this process's memory.
    for name in variables:
        monkeypatch.delenv(name)
    masking._remembered.clear()
    cli.ok("report", sweep["sweep"], "--output", "out/report.html")
    cli.ok("export", run["run"], "--output", "out/exported")
    orchestrator.log_model(run["run"])
    cli.ok("compare", sweep["sweep"], "--by", "lr", "--format", "html", "--output", "out/by.html")
    Path("out/runs.csv").write_text(cli("runs", sweep["sweep"], "--csv").out)
    again = cli.ok(f"reload={run['run']}", "train.epochs=1")
    assert cli.ok("show", again["run"])["config"]["vars"]["plain"] == secret["interpolated"]

    holders = holders_of(secret)
    assert leaks_of(secret) == {}
    assert {bool(kinds) for path, kinds in holders.items() if "hydra" in path.parts} == {False}
    assert {kind for kinds in holders.values() for kind in kinds} == secret.keys() - {"address"}
    params = [run.data.params for run in mlflow_runs(mlflow_client(tmp_path / "outputs"))]
    assert {"lr": "1", "db.password": "***", "remark": "***"}.items() <= next(
        found for found in params if "remark" in found
    ).items()
    assert cli.ok("eval", "out/exported")["metrics"]["val_loss"] == run["metrics"]["val_loss"]

    cli.ok("rm", sweep["sweep"], "--yes")
    assert b"run.sh" not in Path("outputs/mlflow.db").read_bytes()
    assert not list(Path("outputs/mlartifacts").rglob("said.txt"))


PRINTS_ALL = """
import argparse, os, sys
parser = argparse.ArgumentParser()
parser.add_argument("--api-key", default="%s")
options, words = parser.parse_known_args()
print(options.api_key, os.environ["SERVICE_TOKEN"], os.environ["DB_PASSWORD"] == "pw1", words)
for word in filter(os.path.isfile, words):
    print(*open(word).read().split('"')[::-1])
print("loss", len(sys.argv))
"""
# Slurm's programs, which keep what they are given.
RECORDS = """#!/bin/sh
echo "$@" >> out/slurm.txt
case $0 in *sbatch) cat >> out/slurm.txt; echo 1 ;; *sinfo) echo 127.0.0.1 ;; esac
"""


def test_planted_secrets_stay_out_of_queues_jobs_and_comparisons(
    tracked_cli, tmp_path, monkeypatch
):
    cli, rng = tracked_cli, random.Random(2)
    kinds = "code json toml fixed swept other word variable"
    secret = {kind: made_up(rng) for kind in kinds.split()}
    for name in ("out", "bin"):
        Path(name).mkdir()
    for name in ("sbatch", "squeue", "scancel", "sinfo"):
        Path("bin", name).write_text(RECORDS)
        Path("bin", name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SERVICE_TOKEN", secret["variable"])
    monkeypatch.setenv("DB_PASSWORD", "pw1")
    Path("app.py").write_text(PRINTS_ALL % secret["code"])
    Path("a.json").write_text(json.dumps({"lr": 1, "db": {"password": secret["json"]}}))
    Path("b.toml").write_text(f'[hub]\ntoken = "{secret["toml"]}"\n')
    parameters = {"password": {"value": secret["fixed"]}}
    parameters["token"] = {"values": [secret["swept"], secret["other"]]}
    command = [sys.executable, "${program}", "${args}"]
    file = {"program": "app.py", "method": "grid", "command": command, "parameters": parameters}
    Path("sweep.yaml").write_text(yaml.safe_dump(file | {"metric": {"name": "val_loss"}}))
    local, metric = ("launcher=local", "resources.cpus=1"), ("--metric", r"val_loss=loss (\S+)")
    script = "--", sys.executable, "app.py", "{config:a.json}", "{config:b.toml}"
    script += "--password", secret["word"]

    sweep = cli.ok("-m", "--wandb", "sweep.yaml", *local, *metric)["sweep"]
    with booked("everything", Needs(cpus=1e6, all_cpus=1e6)):
        queued = cli(
            "--queue", "--json", "objective.at=last", "lr=2", *local, *metric, *script
        ).json["run"]
        Path("out/queue.txt").write_text("".join(map(Path.read_text, queue_dir().glob("*.json"))))
    assert cli("wait", queued).status == 0
    assert cli("--queue", "lr=3", "launcher=slurm", *metric, *script).status == 0

    monkeypatch.delenv("SERVICE_TOKEN")
    for name, words in {
        "logs": ["logs", queued],
        "by": ["compare", sweep, "--by", "token", "--json", "--plot", "out/by.svg"],
        **{form: ["compare", sweep, queued, "--format", form] for form in FORMATS},
    }.items():
        masking._remembered.clear()
        done = cli(*words)
        assert done.status == 0, done.err
        Path(f"out/{name}.txt").write_text(done.out + done.err)
    assert "True" in Path("out/logs.txt").read_text()
    assert "--from-queue" in Path("out/slurm.txt").read_text()
    entries = Path("out/queue.txt").read_text()
    assert queued in entries and '"pw1"' not in entries
    assert leaks_of(secret) == {}


def holders_of(secret):
    files = [path for top in ("outputs", "out") for path in Path(top).rglob("*") if path.is_file()]
    return {p: [k for k, v in secret.items() if v.encode() in p.read_bytes()] for p in files}


def leaks_of(secret):
    return {
        path: kinds
        for path, kinds in holders_of(secret).items()
        if kinds and (path.parts[1] not in ("runs", "sweeps") or not is_private(path))
    }


def is_private(path):
    """What the script itself wrote is covered by its run's folder."""
    is_scripts = {"files", "said.txt"} & set(path.parts)
    places = path.parents[:-3] if is_scripts else [path]
    return any(not place.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for place in places)


@pytest.mark.parametrize(
    "value", ["Zq81xk2Lp0", "it's 81xk 2Lp0 " * 12 + "end", "#Zq81xk2Lp0", "Zq81\nxk2Lp0"]
)
def test_a_known_secret_is_found_however_yaml_writes_it(monkeypatch, value):
    monkeypatch.setenv("SERVICE_PASSWORD", value)
    text = masked_file("config.yaml", yaml.safe_dump({"vars": {"plain": value}}))
    assert yaml.safe_load(text) == {"vars": {"plain": "***"}}
