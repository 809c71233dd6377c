"""Chats through the templates of real model families."""

import json

import pytest

from support.data import chat, reading_of, template_of
from swarmpulse import ConfigError
from swarmpulse.peers.training.data.survey import survey

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOL = {"name": "tide", "description": "The next high water.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"name": "tide", "arguments": {"port": "Leith"}}
ASKED, ANSWERED = chat("When?", "At noon.")["messages"]
WITH_TOOLS = [
    ASKED,
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "12:00"},
    ANSWERED,
]


def example(folder, row, family):
    """The whole text, its learnt text_spans, what was dropped, and the tokenizer."""
    reading, _ = reading_of(folder, [row], template=family and template_of(family), sequence_length=2048)
    found = survey(reading, is_endless=False)
    learnt = [each.text for each in found.example if each.is_learnt]
    return "".join(each.text for each in found.example), learnt, found.dropped, reading.encoder.tokenizer


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "glm4moe"])
def test_tool_calls_are_learnt_and_their_results_are_only_read(tmp_path, family):
    text, (call, answer), _, tokenizer = example(tmp_path, {"messages": WITH_TOOLS, "tools": TOOLS}, family)
    assert text.startswith(tokenizer.apply_chat_template(WITH_TOOLS, tools=TOOLS, tokenize=False))
    assert "tide" in call and "Leith" in call and "At noon." in answer and "12:00" not in call + answer
    assert call.endswith("|>") and answer.endswith("|>")
    assert text.startswith(
        tokenizer.apply_chat_template([ASKED], tools=TOOLS, tokenize=False, add_generation_prompt=True) + call
    )


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": json.dumps(TOOLS),
            "messages": [
                ASKED | {"tool_calls": None},
                {
                    "role": "assistant",
                    "tool_calls": [{"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}],
                },
                *WITH_TOOLS[2:],
            ],
        },
        {
            "functions": [TOOL | {"strict": None}],
            "messages": [
                ASKED,
                {
                    "role": "assistant",
                    "content": None,
                    "function_call": CALL | {"arguments": {"port": "Leith", "day": None}},
                },
                {"role": "function", "content": "12:00"},
                ANSWERED,
            ],
        },
        {
            "tools": json.dumps([TOOL]),
            "conversations": [
                {"from": "human", "value": "When?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "12:00"},
                {"from": "gpt", "value": "At noon."},
            ],
        },
    ],
)
def test_the_spellings_of_tool_calls(tmp_path, row):
    assert (
        example(tmp_path, row, "qwen3")[:2] == example(tmp_path, {"messages": WITH_TOOLS, "tools": TOOLS}, "qwen3")[:2]
    )


def test_calls_in_turns_of_their_own_are_one_answer(tmp_path):
    row = {"messages": [*WITH_TOOLS[:2], *WITH_TOOLS[1:]], "tools": TOOLS}
    assert [each.count("Leith") for each in example(tmp_path, row, "qwen3")[1]] == [2, 0]


@pytest.mark.parametrize("family", ["qwen2_5", "smollm2"])
def test_tools_that_a_row_has_written_out_itself_are_not_written_again(tmp_path, family):
    turns = {"system": "<tools>tide</tools>", "user": "When?", "gpt": "<tool_call>tide</tool_call>"}
    turns |= {"tool": "<tool_response>\n12:00\n</tool_response>", "assistant": "At noon."}
    row = {"tools": TOOLS, "conversations": [{"from": role, "value": text} for role, text in turns.items()]}
    text = example(tmp_path, row, family)[0]
    assert [text.count(tag) for tag in ("<tools>", "<tool_response>", "</tool_response>")] == [1, 1, 1]


@pytest.mark.parametrize("family", [None, "smollm2", "gemma3", "llama3"])
@pytest.mark.parametrize("row", [{"messages": [ASKED, ANSWERED], "tools": TOOLS}, {"messages": WITH_TOOLS}])
def test_a_template_without_tools_takes_no_row_that_has_any(tmp_path, family, row):
    with pytest.raises(ConfigError, match="1 with tools, which the model's chat template does not take"):
        example(tmp_path, row, family)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWERED | {"reasoning_content": "Springs."}]},
        {"messages": [ASKED, ANSWERED | {"thinking": "Springs."}]},
        chat("When?", [{"type": "thinking", "thinking": "Springs."}, {"type": "text", "text": "At noon."}]),
        {"question": "When?", "Complex_CoT": "Springs.", "response": "At noon."},
    ],
)
@pytest.mark.parametrize(("family", "has_place"), [("qwen3", True), ("gptoss", True), ("smollm2", False)])
def test_reasoning_is_learnt_or_counted_as_dropped(tmp_path, row, family, has_place):
    _, (answer,), dropped, _ = example(tmp_path, row, family)
    assert "At noon." in answer and ("Springs." in answer) == has_place == (not dropped)


def test_reasoning_between_think_tags_that_a_template_strips_is_counted_too(tmp_path):
    assert example(tmp_path, chat("a", "<think>hm</think>b"), "deepseek_r1_distill")[2]
    assert not example(tmp_path, chat("a", "<think>\n\n</think>b"), "deepseek_r1_distill")[2]


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_5_think", "gemma", "gemma3", "llama3_2", "phi3", "gptoss", "glm4moe"]
)
def test_what_is_learnt_is_all_that_follows_the_prompt_up_to_the_end_of_the_turn(tmp_path, family):
    text, (answer,), _, tokenizer = example(tmp_path, {"messages": [ASKED, ANSWERED]}, family)
    assert text.startswith(tokenizer.apply_chat_template([ASKED], tokenize=False, add_generation_prompt=True) + answer)
    assert answer.partition("At noon.")[2] in tokenizer.all_special_tokens


def test_a_system_message_that_the_template_refuses_opens_the_first_question(tmp_path):
    row = {"messages": [{"role": "developer", "content": "Be brief."}, ASKED, ANSWERED]}
    assert example(tmp_path, row, "gemma")[:2] == example(tmp_path, row, "gemma3")[:2]
    assert "Be brief.\n\nWhen?" in example(tmp_path, row, "gemma")[0]


def test_a_message_that_the_template_would_leave_out_skips_its_chat(tmp_path):
    with pytest.raises(ConfigError, match="1 refused by the model's chat template"):
        example(tmp_path, {"messages": [{"role": "narrator", "content": "Fog."}, ASKED, ANSWERED]}, "qwen3")


def test_a_chat_may_begin_with_an_answer_or_have_two_in_a_row_or_hold_our_tags(tmp_path):
    row = {"messages": [ANSWERED, ANSWERED | {"content": "Or \ufdd00-\ufdd1so."}]}
    assert example(tmp_path, row, "smollm2")[1] == ["At noon.<|im_end|>", "Or 0-\ufdd1so.<|im_end|>"]
