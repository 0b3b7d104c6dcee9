import base64

import pytest

from gpuready.base.redaction import redact

LOGIN = base64.b64encode(b"ci:s3cr3t").decode()


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("/home/someone/env/bin/python", "~/env/bin/python"),
        ("/data/me/x and /data/merged", "~/x and /data/merged"),
        ("https://user:pass@example.com/simple", "https://REDACTED@example.com/simple"),
        ("https://ci:p@s/s#w?d@example.com/s", "https://REDACTED@example.com/s"),
        ("https://ci:12/34@example.com", "https://REDACTED@example.com"),
        ("https://ci:two words@example.com", "https://REDACTED@example.com"),
        ("git+https://t0ken@example.com/a@main", "git+https://REDACTED@example.com/a@main"),
        ("http://a:b@one.test,http://c:d@two.test", "http://REDACTED@one.test,http://REDACTED@two.test"),
        ("https://example.com/f?sv=1&X-Amz-Credential=a", "https://example.com/f?sv=REDACTED&X-Amz-Credential=REDACTED"),
        ("with url: /f?access_token=abc (403)", "with url: /f?access_token=REDACTED (403)"),
        ("https://example.com/f?s3cr3ts3cr3t", "https://example.com/f?REDACTED"),
        ("sent Bearer abc.DEF-123 twice", "sent Bearer REDACTED twice"),
        (f"sent Basic {LOGIN}", "sent Basic REDACTED"),
        ("{'Authorization': 'Token abc', 'a': 1}", "{'Authorization': 'REDACTED', 'a': 1}"),
        ('{"api_key": "a b", "n": 1}', '{"api_key": REDACTED, "n": 1}'),
        ("HF_TOKEN=abc train --hub_token def", "HF_TOKEN=REDACTED train --hub_token REDACTED"),
        ("password: hunter2", "password: REDACTED"),
        ("hf_" + "a" * 30, "REDACTED"),
        ("said very-private-value", "said REDACTED"),
    ],
)  # fmt: skip
def test_private_details_are_removed(monkeypatch, text, clean):
    monkeypatch.setenv("HOME", "/data/me")
    monkeypatch.setenv("MY_TOKEN", "very-private-value")
    assert redact(text) == clean


@pytest.mark.parametrize(
    "text",
    [
        "eos_token=<|im_end|> max_tokens=128 pad_token: x",
        "unknown key: lora.rank, did you mean r?",
        "a basic configuration needs a Bearer token",
        "git+https://example.com/a/b@main#egg=c",
        "http://localhost:8080/simple and ask me@example.com",
        "hf_hub_download_with_retries failed",
    ],
)
def test_what_a_reader_needs_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize("piece", ["://", "://a:", "a", "?a", 'token="', "eyJ-", "Basic ", "@:"])
def test_a_very_long_line_is_still_redacted(piece):
    """A pattern that backtracks would stall the suite here."""
    assert redact(piece * (100_000 // len(piece)) + "\n password=x").endswith("password=REDACTED")
