import os

import pytest
from support import as_json, distgpt
from trained_runs import twin_of

import distgpt as api
from distgpt.cli.attention import drawing

pytest_plugins = ["trained_runs"]

PROMPT = "A irmã não comeu o bolo porque já era noite"  # longer than one block of queries


@pytest.mark.parametrize(
    ("name", "engine"), [("lines_run", "compiled"), ("classic_run", "compiled"), ("stream_run", "python")]
)
def test_maps_are_pytorchs_causal_and_sum_to_one(name, engine, request):
    run = request.getfixturevalue(name)
    model, result = api.load(run), as_json("attention", run, "--prompt", PROMPT, "--engine", engine)
    assert result["tokens"] == ["<BOS>"] * model.settings.lines + list(PROMPT)
    expected = twin_of(model).attention([model.vocabulary.ids[token] for token in result["tokens"]])
    for our_layer, their_layer in zip(result["attention"], expected, strict=True):
        for our_head, their_head in zip(our_layer, their_layer, strict=True):
            for query, (ours, theirs) in enumerate(zip(our_head, their_head, strict=True)):
                assert ours == pytest.approx(theirs, abs=1e-5)
                assert sum(ours) == pytest.approx(1, abs=1e-5) and not any(ours[query + 1 :])


def test_a_long_prompt_is_cut_as_sampling_cuts_it(stream_run):
    told = []
    model = api.load(stream_run, tell=told.append)
    assert model.attention(2 * PROMPT) == model.attention((2 * PROMPT)[-48:])
    assert told == ["The model sees only the prompt's last 48 characters."]
    assert model.attention("").tokens == ["\n"]


def test_the_terminal_gets_every_head_within_its_width(lines_run):
    done = distgpt("attention", lines_run, "--prompt", "O gato", env=os.environ | {"COLUMNS": "45"})
    lines = done.stdout.splitlines()[2:]
    assert all(f"layer {layer}, head {head}" in done.stdout for layer in (0, 1) for head in (0, 1))
    assert 22 < max(map(len, lines)) <= 45


def test_a_drawing_shades_by_weight():
    lines = drawing("title", [[1, 0, 0], [0.5, 0.5, 0], [0.01, 0.1, 0.89]], ["a", "猫", "c"], 2)
    assert [line.rstrip() for line in lines[1:]] == ["   a 猫c", "a  ██", "猫 ▓▓▓▓", "c  ··░░██"]


def test_one_layer_and_one_head_give_one_map(lines_run):
    every, words = api.load(lines_run).attention("O gato"), ["attention", lines_run, "--prompt", "O gato"]
    one = as_json(*words, "--layer", 1, "--head", 0)
    assert (one["attention"], one["layers"], one["heads"]) == ([[every.attention[1][0]]], [1], [0])
    assert api.load(lines_run).attention("O gato", head=1).attention == [
        [maps[1]] for maps in every.attention
    ]
    drawn = distgpt(*words, "--layer", 1, "--head", 0).stdout
    assert drawn.count("layer") == 1 and "layer 1, head 0" in drawn
    assert "--layer must be a whole number from 0 to 1" in distgpt(*words, "--layer", 2, status=2).stderr


def test_long_labels_head_their_columns_downwards():
    lines = drawing("title", [[1, 0], [0, 1]], ["a", "·the"], 1)
    assert [line.rstrip() for line in lines[1:]] == [
        "      ·",
        "      t",
        "      h",
        "     ae",
        "a    █",
        "·the ·█",
    ]
