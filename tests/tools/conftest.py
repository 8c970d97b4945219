import tempfile

import pytest

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def _reproducers_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def minilm():
    """The pretrained model, and a function from sentences to its padded inputs."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    return AutoModel.from_pretrained(MINILM), lambda text: tokenizer(text, padding=True, return_tensors="pt")
