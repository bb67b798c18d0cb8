import contextlib
import json
import os
import shutil
import socket
import subprocess
import urllib.request

import pytest
from support import distgpt, wait_for
from trained_runs import launch_without

import distgpt as api
from distgpt.inference.decoding import Decoder

pytest_plugins = ["trained_runs"]

PROMPT = "A irmã não "
LENGTH = 36  # with the prompt and <BOS>, the whole context
LOOPBACK = "127.0.0.1"
BOTH = ["lines_run", "stream_run"]
SUBWORDS = ["subword_lines_run", "subword_run"]
WHOLE_WORDS = "Ontem a menina"  # Other programs heal no prompt, so this one ends where a token does.
NEW_TOKENS = 20
FLOAT32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]  # By default, llama.cpp's KV cache has 16 bits.
UNUSUAL = "  猫 não\t\tviu 🙂 <s> <0x41> <unk>, 1234.\n\n\n     Já é  noite \n"


def our_greedy_text(run, prompt=PROMPT):
    return api.load(run).sample(prompt, temperature=0, length=LENGTH, count=1)[0]


def assert_is_our_greedy_text(model, text):
    length = len(text) - len(WHOLE_WORDS)
    assert length > 5 and model.sample(WHOLE_WORDS, temperature=0, length=length, count=1) == [text]


def our_log_probs(model, tokens):
    decoder = Decoder(model.engine, model.model, model.vocabulary, 1)
    return [decoder.log_probs_after(tokens[: end + 1]) for end in range(len(tokens))]


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("name", BOTH)
def test_transformers_gives_our_logits_and_our_greedy_text(name, transformers, request, tmp_path):
    run, out = request.getfixturevalue(name), tmp_path / "new" / "hf"
    distgpt("export", run, "--format", "hf", "--out", out, launch=launch_without("torch", "transformers"))
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(out), api.load(run)
    assert not any(loading.values())

    text = our_greedy_text(run)
    inputs = tokenizer(text, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == ours.opening(text)[1]
    log_probs = theirs(**inputs).logits[0].log_softmax(-1)
    assert (log_probs - log_probs.new_tensor(our_log_probs(ours, ours.opening(text)[1]))).abs().max() < 1e-4

    written = theirs.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=LENGTH)
    assert tokenizer.decode(written[0], skip_special_tokens=True) == text


@pytest.mark.parametrize("name", SUBWORDS)
def test_transformers_gives_our_sub_words_greedy_text_and_loss(
    name, transformers, request, sentences, tmp_path
):
    ours = api.load(request.getfixturevalue(name))
    (out,) = ours.export("hf", tmp_path / "hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(out), sentences.read_text(encoding="utf-8")
    for some in (text, UNUSUAL + "<EOS>\u2581\0"):
        assert tokenizer.encode(some) == ours.opening(some)[1]
        assert tokenizer.decode(tokenizer.encode(some), skip_special_tokens=True) == some

    written = theirs.generate(**tokenizer(WHOLE_WORDS, return_tensors="pt"), max_new_tokens=NEW_TOKENS)[0]
    assert_is_our_greedy_text(ours, tokenizer.decode(written, skip_special_tokens=True))
    log_probs = theirs(written[None]).logits[0].log_softmax(-1)
    assert (log_probs - log_probs.new_tensor(our_log_probs(ours, written.tolist()))).abs().max() < 1e-4

    text = text[: text.index("\n", 1000) + 1] + "O 猫 leu.\n"
    (file := tmp_path / "text.txt").write_text(text, encoding="utf-8", newline="")
    documents, context, loss = (
        text.splitlines() if ours.settings.lines else [text],
        ours.settings.context,
        0.0,
    )
    for document in documents:
        ids = tokenizer.encode(document, add_special_tokens=False)
        ids = written.new_tensor([tokenizer.bos_token_id, *ids, tokenizer.eos_token_id])
        for inputs, targets in zip(ids[:-1].split(context), ids[1:].split(context), strict=True):
            loss -= theirs(inputs[None]).logits[0].log_softmax(-1).gather(1, targets[:, None]).sum().item()
    characters = sum(len(document) + 1 for document in documents)
    assert ours.evaluate(file).loss == pytest.approx(loss / characters, rel=1e-5)


def test_the_tokenizer_round_trips_and_hides_nothing(stream_run, markup_run, transformers, tmp_path):
    def tokenizer_of(run):
        (out,) = api.load(run).export("hf", tmp_path / run.parent.name)
        return transformers.AutoTokenizer.from_pretrained(out)

    tokenizer, text = tokenizer_of(stream_run), "  A irmã , já  é .\n\n não \n"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("irma\u0303\r\n") == tokenizer.encode("irmã\n")
    with pytest.raises(Exception, match="unknown character"):
        tokenizer.encode("猫")
    assert tokenizer_of(markup_run).encode("<EOS>") == api.load(markup_run).vocabulary.encode("<EOS>")


def program(name):
    pytest.importorskip("gguf")
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def free_port():
    with socket.create_server((LOOPBACK, 0)) as free:
        return free.getsockname()[1]


def ask(port, path, **body):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data = json.dumps(body).encode() if body else None
    with direct.open(f"http://{LOOPBACK}:{port}{path}", data, timeout=120) as answer:
        return json.load(answer)


@contextlib.contextmanager
def serving(words, port, health, env=None):
    def is_ready():
        assert server.poll() is None, "the server has ended"
        with contextlib.suppress(OSError):
            return ask(port, health)

    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(list(map(str, words)), env=env, **quiet) as server:
        try:
            wait_for(is_ready)
            yield
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("name", "prompt"),
    [("lines_run", PROMPT), ("stream_run", " já  é.\n\nO "), ("markup_run", "\u2581 <")],
)
def test_llama_cpp_writes_our_greedy_text(name, prompt, request, tmp_path):
    llama, run = program("llama-server"), request.getfixturevalue(name)
    out, port = tmp_path / "model.gguf", free_port()
    distgpt("export", run, "--format", "gguf", "--out", out, launch=launch_without("torch", "transformers"))
    with serving([llama, "-m", out, "-t", 1, "--host", LOOPBACK, "--port", port], port, "/health"):
        tokens = ask(port, "/tokenize", content=prompt, add_special=True)["tokens"]
        written = ask(port, "/completion", prompt=prompt, n_predict=LENGTH, temperature=0)["content"]
        assert ask(port, "/completion", prompt="猫 a", n_predict=1)["tokens_predicted"] == 1
    assert tokens == api.load(run).opening(prompt)[1]
    assert prompt + written == our_greedy_text(run, prompt)


@pytest.mark.parametrize("name", SUBWORDS)
def test_llama_cpp_gives_our_sub_words_logits_and_greedy_text(name, request, sentences, tmp_path):
    llama, ours, port = program("llama-server"), api.load(request.getfixturevalue(name)), free_port()
    out, _ = ours.export("gguf", tmp_path / "model.gguf")
    with serving([llama, "-m", out, "-t", 1, *FLOAT32, "--host", LOOPBACK, "--port", port], port, "/health"):
        for text in (sentences.read_text(encoding="utf-8"), UNUSUAL):
            tokens = ask(port, "/tokenize", content=text, add_special=True)["tokens"]
            assert tokens == ours.opening(text)[1]
            assert ask(port, "/detokenize", tokens=ours.vocabulary.encode(text))["content"] == text
        answer = ask(port, "/completion", prompt=WHOLE_WORDS, n_predict=NEW_TOKENS, temperature=0, n_probs=50)
    assert_is_our_greedy_text(ours, WHOLE_WORDS + answer["content"])
    expected = our_log_probs(ours, ours.opening(WHOLE_WORDS)[1])[-1]
    likeliest = answer["completion_probabilities"][0]["top_logprobs"]
    assert len(likeliest) == 50
    assert [one["logprob"] for one in likeliest] == pytest.approx(
        [expected[one["id"]] for one in likeliest], abs=1e-4
    )


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A server of our own. Gives its port, and a function that runs its client."""
    path, home, port = program("ollama"), str(tmp_path_factory.mktemp("ollama")), free_port()
    own = {"OLLAMA_HOST": f"{LOOPBACK}:{port}", "OLLAMA_MODELS": home, "OLLAMA_NO_CLOUD": "1", "HOME": home}
    env = os.environ | own

    def client(*words):
        return subprocess.check_output([path, *words], env=env, input="", encoding="utf-8", timeout=120)

    with serving([path, "serve"], port, "/api/version", env):
        yield port, client


@pytest.mark.parametrize("name", BOTH)
def test_ollama_writes_our_greedy_text_and_a_plain_run_stops(name, ollama, request, sentences, tmp_path):
    (port, client), run = ollama, request.getfixturevalue(name)
    _, modelfile = api.load(run).export("gguf", tmp_path / "a model.gguf")
    with modelfile.open("a") as file:
        file.write("PARAMETER seed 1\n")
    client("create", name, "-f", modelfile)
    options = {"temperature": 0, "num_predict": LENGTH}
    answer = ask(port, "/api/generate", model=name, prompt=PROMPT, stream=False, options=options)
    assert PROMPT + answer["response"] == our_greedy_text(run)

    written = client("run", "--nowordwrap", name, PROMPT).strip()
    assert 0 < len(written) <= 300
    if name == "stream_run":  # Long after the context has filled, it still writes as the corpus does.
        text = sentences.read_text(encoding="utf-8")
        triples = [written[i : i + 3] for i in range(100, len(written) - 2)]
        assert sum(triple in text for triple in triples) >= 0.7 * len(triples)


@pytest.mark.parametrize("name", SUBWORDS)
def test_ollama_reads_our_sub_words_and_writes_our_greedy_text(name, ollama, request, tmp_path):
    (port, client), ours = ollama, api.load(request.getfixturevalue(name))
    client("create", name, "-f", ours.export("gguf", tmp_path / "model.gguf")[1])
    options = {"temperature": 0, "num_predict": NEW_TOKENS}
    answer = ask(port, "/api/generate", model=name, prompt=WHOLE_WORDS, stream=False, options=options)
    assert_is_our_greedy_text(ours, WHOLE_WORDS + answer["response"])
    tokens = ours.vocabulary.encode(WHOLE_WORDS)
    assert answer["context"][: len(tokens)] == tokens
    assert answer["prompt_eval_count"] == len(ours.opening(WHOLE_WORDS)[1])


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_classic_has_no_twin(classic_run, format, tmp_path):
    done = distgpt("export", classic_run, "--format", format, "--out", tmp_path / "out", status=2)
    assert "classic" in done.stderr and not any(tmp_path.iterdir())


def test_nothing_is_overwritten(lines_run, tmp_path):
    pytest.importorskip("gguf")
    model, mine = api.load(lines_run), [tmp_path / "Modelfile", tmp_path / "old.gguf"]
    for path in mine:
        path.write_text("mine")
    refused = [("hf", tmp_path), ("hf", mine[0]), ("gguf", mine[1]), ("hf", mine[0] / "below")]
    for format, out in [*refused, ("gguf", tmp_path / 'a"\nSYSTEM x.gguf')]:
        with pytest.raises(api.InputError, match="another --out"):
            model.export(format, out)
    written = model.export("gguf", tmp_path / "new.gguf")
    assert written[1].name == "new.Modelfile" and set(tmp_path.iterdir()) == {*mine, *written}
    assert all(path.read_text() == "mine" for path in mine)


@pytest.mark.parametrize(
    ("extra", "module", "words"),
    [
        ("gguf", "gguf", ["export", "RUN", "--format", "gguf", "--out"]),
        ("report", "matplotlib", ["report", "RUN", "--out"]),
        ("tensorboard", "tensorboard", ["--tensorboard", "--run"]),
    ],
)
def test_a_missing_extra_is_one_line_with_the_cure(extra, module, words, lines_run, tmp_path):
    words = [lines_run if word == "RUN" else word for word in words]
    done = distgpt(*words, tmp_path / "out", launch=launch_without(module), status=1)
    assert done.stderr.endswith(f'pip install ".[{extra}]"\n') and done.stderr.count("\n") == 1
    assert not any(tmp_path.iterdir())
