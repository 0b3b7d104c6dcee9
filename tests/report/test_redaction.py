import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuready.base.console import printable
from gpuready.base.process import Command
from gpuready.base.redaction import redact, redact_all, without_homes
from gpuready.findings import Report, failed
from gpuready.findings.codes import CODES
from gpuready.findings.signatures import SIGNATURES
from gpuready.report import html
from gpuready.report.output import print_json

KEY = "0123456789abcdef" * 2 + "01234567"
MIXED = "aB3dE5gH7jK9mN1pQ2sT4vW6yZ8bC0eF2hJ4"
LOGIN = base64.b64encode(b"ci:s3cr3t").decode()

# § stands for the credential. These say that it is one, so it may be any text.
NAMED = """\
HF_TOKEN=§ python train.py
export WANDB_API_KEY="§"
PGPASSWORD=§ psql
env="AWS_SECRET_ACCESS_KEY=§"
train --hub_token § --lr 1
train --hub-token=§ --lr 1
train --token §
train --training.hub_token §
Command 'llamafactory-cli train --swanlab_api_key §' returned non-zero exit status 1.
Command '['python', 'train.py', '--password', '§']' returned non-zero exit status 1.
not used by the HfArgumentParser: ['--wandb_api_key', '§']
["train", "--api-key", "§"]
['train', '--hf_token=§', '--lr']
runpodctl config --apiKey §
{'MLFLOW_TRACKING_TOKEN': '§', 'a': 1}
{"api_key": "§", "n": 1}
{"apiKey":"§"}
{\\"client_secret\\": \\"§\\"}
{'token': '§'}
os.environ['COMET_API_KEY'] = '§'
Namespace(hub_token='§', lr=1)
TrainingArguments(hub_token=§, lr=1)
from_pretrained(name, token="§")
password: §
  hf_token: §  # mine
wandb.api_key = §
API key: §
Incorrect API key provided: §.
Authorization: Bearer §
curl -H 'Authorization: Token §' x
{'Authorization': 'Bearer §', 'a': 1}
X-Api-Key: §
PRIVATE-TOKEN: §
sent Bearer § twice
git+https://§@example.com/a@main
with url: /f?access_token=§ (403)
https://example.com/f?sv=1&X-Amz-Credential=§&b=2
Server=a;AccountKey=§
docker login -u me -p § example.com
['swanlab', 'login', '-k', '§']
echo § | docker login --password-stdin
sshpass -p § ssh example.com
curl -s -u me:§ https://example.com
get(url, auth=('me', '§'))
machine example.com login me password §
""".splitlines()
# In these it is one only if it looks like one.
RANDOM = """\
wandb login §
wandb login --relogin §
wandb login --host https://example.com §
Command '['wandb', 'login', '§']' returned non-zero exit status 1.
wandb.login(key="§")
login('§')
WANDB_KEY=§
HF_TOKEN_WRITE=§
train --key §
token: §
Invalid token §
the API key is §
[('api_key', '§')]
aws configure set aws_secret_access_key §
vastai set api-key §
ngrok config add-authtoken §
https://example.com/f?§
https://example.com/f?sv=1&sig=§
https://example.com/f?code=§
""".splitlines()
WEBHOOKS = """\
https://hooks.slack.com/services/T0000/B0000/§
Max retries exceeded with url: /services/T0000/B0000/§ (Caused by
https://discord.com/api/webhooks/1234/§
https://example.webhook.office.com/webhookb2/a@b/IncomingWebhook/§
https://open.feishu.cn/open-apis/bot/v2/hook/§
https://api.telegram.org/bot12345678:§/sendMessage
https://hc-ping.com/§
Cookie: session=§; b=2
""".splitlines()
PREFIXES = (
    "hf_ api_org_ wandb_v1_ ghp_ github_pat_ glpat- sk- sk-ant-api03- sk-proj- sk_live_ gsk_ rpa_"
    " r8_ npm_ dckr_pat_ nvapi- xai- tskey- pypi-AgE xoxb- AIza ya29. eyJ"
)
KEPT = f"""\
eos_token: <|im_end|>
eos_token=<|im_end|> max_tokens=512 pad_token: x
{{'bos_token': '<s>', 'pad_token': '[PAD]', 'eos_token_id': 151643, 'num_tokens': 12345678901.0}}
--eos_token </s> --pad_token PAD --max_new_tokens 512
eot_token: <|reserved_special_token_250|>
tokenizer_path=/models/Qwen2.5-7B/snapshots/{KEY}/tokenizer.json
tokenizer: meta-llama/Llama-3.1-8B
revision: {KEY}
https://example.com/a/b/resolve/{KEY}/config.json?download=true
https://example.com/a?revision={KEY}
git+https://example.com/a/b@{KEY}#egg=c
ssh://git@example.com/a/b
sha256: {KEY}{KEY[:24]}
cache_key={KEY}
GPU-8932f937-d72c-4106-c12f-20bd9faed9f6
unknown key: lora.rank, did you mean r?
Missing key: model.layers.10.self_attn.q_proj.weight
text_key=messages TestPass=0.25
--world_info=eyJsb2NhbGhvc3QiOiBbMCwgMSwgMiwgM119
KeyError: 'token'
Unexpected token: 151643
hub_token: unknown key
hub_token=None, use_auth_token=True, push_to_hub_token=<PUSH_TO_HUB_TOKEN>
usage: train.py [--hub_token HUB_TOKEN]
--hub_token is required
from_pretrained(name, token=token)
api_key=os.environ["OPENAI_API_KEY"]
HF_TOKEN=$HF_TOKEN gpuready train
export HF_TOKEN=hf_...
HF_TOKEN_PATH=/secrets/token
GOOGLE_APPLICATION_CREDENTIALS=/secrets/key.json
TOKENIZERS_PARALLELISM=false
run `hf auth login` and try again
wandb login --relogin
gpuready train --set model.eos_token='<|im_end|>' --set lora.r=8
pip install torch==2.5.1 --index-url https://example.com/whl/cu124
http://localhost:8080/simple and ask me@example.com
http://localhost:8080/a@main
a basic configuration needs a Bearer token
hf_hub_download_with_retries failed
sk-learn-compatible-estimators and flask-sqlalchemy-extension
""".splitlines()


@pytest.mark.parametrize("secret", [KEY, MIXED, "hunter2", "swordfish"])
def test_a_named_credential_is_removed_and_nothing_else(secret):
    found = [redact(text.replace("§", secret)) for text in NAMED]
    assert found == [text.replace("§", "REDACTED") for text in NAMED]


@pytest.mark.parametrize("secret", [KEY, MIXED, "8932f937-d72c-4106-c12f-20bd9faed9f6"])
def test_a_key_is_removed_where_keys_are_given(secret):
    found = [redact(text.replace("§", secret)) for text in RANDOM]
    assert found == [text.replace("§", "REDACTED") for text in RANDOM]


def test_webhooks_and_cookies_are_removed():
    assert [text for text in WEBHOOKS if KEY in redact(text.replace("§", KEY))] == []


@pytest.mark.parametrize("in_data", [False, True])
def test_well_known_keys_are_removed_wherever_they_stand(in_data):
    keys = [
        *(prefix + MIXED for prefix in PREFIXES.split()),
        "AKIA" + MIXED[:16].upper(),
        f"local-{KEY}",
    ]
    assert {redact(f"a {key} b", in_data=in_data) for key in keys} == {"a REDACTED b"}


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("https://ci:p@s/s#w?d@example.com/s", "https://REDACTED@example.com/s"),
        ("redis://:hunter2@example.com:6379", "redis://REDACTED@example.com:6379"),
        ("https://ci:12/34@example.com", "https://REDACTED@example.com"),
        ("https://ci:two words@example.com", "https://REDACTED@example.com"),
        ("http://a:b@one.test,http://c:d@two.test",
         "http://REDACTED@one.test,http://REDACTED@two.test"),
        (f"sent Basic {LOGIN}", "sent Basic REDACTED"),
        ('{"api_key": "a b", "n": 1}', '{"api_key": "REDACTED", "n": 1}'),
        ("password=p@ss,w&rd! next", "password=REDACTED next"),
        (f"-----BEGIN PRIVATE KEY-----\n{MIXED}\n{KEY}\n-----END",
         "-----BEGIN PRIVATE KEY-----REDACTED\n-----END"),
    ],
)  # fmt: skip
def test_awkward_credentials_are_removed_whole(text, clean):
    assert redact(text) == clean


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [("MY_TOKEN", "very-private-value", True), ("DB_PASS", "swordfish", True),
     ("RUNPOD_KEY", KEY, True), ("SLACK_WEBHOOK", f"https://example.com/{KEY}", True),
     ("EOS_TOKEN", "<|im_end|>", False), ("TEXT_KEY", "messages", False),
     ("TOKENIZER", "meta-llama/Llama-3.1-8B", False), ("HF_TOKEN_PATH", "/a/b/token", False),
     ("GIT_COMMIT", KEY, False), ("API_KEY", "false", False)],
)  # fmt: skip
def test_the_values_of_secret_variables_are_removed(monkeypatch, name, value, is_secret):
    monkeypatch.setenv(name, value)
    assert redact(f"said {value}.") == f"said {'REDACTED' if is_secret else value}."


def test_a_password_that_is_a_word_leaves_paths_alone(monkeypatch):
    monkeypatch.setenv("JUPYTER_PASSWORD", "training")
    assert redact("--config training/config.yaml") == "--config training/config.yaml"


def test_what_a_reader_needs_stays():
    assert [redact(text) for text in KEPT] == KEPT


def test_our_own_remedies_stay():
    texts = [text for code in CODES.values() for text in (code.meaning, code.remedy)]
    texts += [text for entry in SIGNATURES for text in (entry.meaning, entry.fix(None)) if text]
    assert [redact(text) for text in texts] == texts


def test_rows_and_answers_lose_only_real_keys(capsys):
    row = 'password: hunter2\npostgres://user:password@db\nconnect(api_key="demo")\n'
    assert printable(f"{row}api_key = '{KEY}'") == f"{row}api_key = 'REDACTED'"
    print_json({"parts": [{"text": f"{row}hf_{MIXED}"}]})
    assert json.loads(capsys.readouterr().out) == {"parts": [{"text": f"{row}REDACTED"}]}


def test_json_is_redacted_by_its_fields_and_stays_valid(capsys):
    print_json({"hub_token": 'a"b', "argv": ["--token", "b"], "eos_token": "x", "max_tokens": 5})
    assert json.loads(capsys.readouterr().out) == {
        "hub_token": "REDACTED", "argv": ["--token", "REDACTED"], "eos_token": "x", "max_tokens": 5,
    }  # fmt: skip


def test_a_report_keeps_its_commands_pasteable_and_its_page_clean():
    finding = failed("run.unknown", "{'password': 'hunter2'}", Command("a --token hunter2"))
    report = Report("regress", "failed", 1, "", (finding,))
    assert isinstance(redact_all(report).checks[0].fix, Command)
    assert "hunter2" not in html.render(report)
    assert "hunter2" not in str(report.to_json())


@pytest.mark.parametrize("flags", [(), ("--json",), ("--markdown",)], ids=str)
def test_no_form_of_a_diagnosis_holds_a_key(gpuready, flags):
    Path("run.log").write_text(f"CalledProcessError: Command '['wandb', 'login', '{KEY}']' failed")
    result = gpuready("diagnose", "run.log", "--junit", "r.xml", *flags)
    assert "REDACTED" in result.out
    assert KEY not in result.out + result.err + Path("r.xml").read_text()


@pytest.mark.parametrize(
    "words", [("diagnose", "--json", "https://me:hunter2@example.com/log"), (f"hf_{MIXED}",)]
)
def test_no_error_holds_a_key(gpuready, words):
    result = gpuready(*words)
    assert "REDACTED" in result.err
    assert "hunter2" not in result.out + result.err


def test_nor_does_a_crash_of_our_own():
    crash = "from gpuready.report.output import exit_code_of as f; import os\n"
    crash += "f(lambda: {}[os.environ['MY_TOKEN']])"
    env = os.environ | {"MY_TOKEN": KEY}
    done = subprocess.run([sys.executable, "-c", crash], env=env, capture_output=True, text=True)
    assert done.stderr.endswith("KeyError: 'REDACTED'\n")


def test_home_folders_are_shortened(monkeypatch):
    monkeypatch.setenv("HOME", "/data/me")
    assert without_homes("/home/someone/env /data/me/x /data/merged") == "~/env ~/x /data/merged"


@pytest.mark.parametrize(
    "piece", ["://", "://a:", "a", "?a", 'token="', "key=", "eyJ-", "sk-", "Basic ", "@:", "login "]
)
def test_a_very_long_line_is_still_redacted(piece):
    """A pattern that backtracks would stall the suite here."""
    assert redact(piece * (100_000 // len(piece)) + "\n password=x").endswith("password=REDACTED")
