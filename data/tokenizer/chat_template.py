"""Finds what a chat template writes between the texts of two turns, by rendering it in jinja2's sandbox.

Standard input is JSON: the `template`, and the named `tokens` that it may use. So is the output.
"""

import sys

if sys.path[0] == "":
    del sys.path[0]  # the working folder may be a download, and nothing in it is to be run

import itertools
import json
import re
import resource
from collections.abc import Sequence
from datetime import datetime
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

ROLES = ["user", "assistant", "system", "tool"]
LONG_CHAT = ["user", "assistant"] * 3 + ["user"]
THOUGHT = "<think>\nA thought.\n</think>"

resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def refuse(cause: str) -> NoReturn:
    raise TemplateError(cause)


sys.stdin.seek(0)
given = json.load(sys.stdin)
started = datetime.now()
# As `transformers` sets it up. Its {% generation %} blocks only mark their text.
sandbox = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
template = sandbox.from_string(
    re.sub(
        r"({%-?\s*(end)?)generation(?=\s*-?%})",
        lambda tag: tag[1] + ("if" if tag[2] else "if true"),
        given["template"],
    ),
    {"raise_exception": refuse, "strftime_now": started.strftime, "tools": None, "documents": None}
    | given["tokens"],
)


def render(roles: Sequence[str], texts: Sequence[str], asks: bool = True) -> str:
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    return template.render(messages=turns, add_generation_prompt=asks)


def joint_names(roles: Sequence[str]) -> list[str]:
    return [" ".join(pair) for pair in itertools.pairwise(["start", *roles, "answer"])]


def joints_of(roles: Sequence[str], asks: bool = True) -> dict[str, str]:
    texts = [f'Turn "{number}",\n<é>.' for number in range(len(roles))]
    parts = re.split("(" + "|".join(map(re.escape, texts)) + ")", render(roles, texts, asks))
    if parts[1::2] != texts:
        refuse("it does not write each turn's text once, unchanged and in order")
    return dict(zip(joint_names(roles), parts[::2], strict=True))


# A plain chat comes first. Every other order of roles adds its joints, if it agrees on those that are known.
joints = joints_of(LONG_CHAT[:3])
for length in range(1, 5):
    for short_chat in itertools.product(ROLES, repeat=length):
        try:
            found = joints_of(short_chat)
        except TemplateError:
            continue  # the template has no place for these turns
        if all(joints.get(name, text) == text for name, text in found.items()):
            joints |= found

# What it does to a text: whether it trims it, and whether it drops an earlier answer's thought.
system = ["system"] if {"start system", "system user"} <= joints.keys() else []
padded = render([*system, *LONG_CHAT[:3]], [f" {role}! " for role in [*system, *LONG_CHAT[:3]]])
trims = [role for role in ROLES if f"{role}!" in padded and f" {role}! " not in padded]
trims += ["tool"] if "user" in trims else []
thinking = render(LONG_CHAT[:3], ["Why?", THOUGHT + "\n\nSo.", "Why?"])
after_thought = (
    None if THOUGHT in thinking else "" if joints["user assistant"] + "\n\nSo." in thinking else "\n"
)

# The pieces must add up to longer chats.
for roles in (LONG_CHAT, [*system, *LONG_CHAT], LONG_CHAT[:1]):
    texts = [f" Text {number}.\n" for number in range(len(roles))]
    kept = [text.strip() if role in trims else text for role, text in zip(roles, texts, strict=True)]
    ours = "".join(joints[name] + text for name, text in zip(joint_names(roles), [*kept, ""], strict=True))
    if ours != render(roles, texts):
        refuse("what it writes around a turn depends on the turn's place or text")

closing = joints_of(LONG_CHAT[:2], asks=False)["assistant answer"]
json.dump({"joints": joints, "closing": closing, "trims": trims, "after_thought": after_thought}, sys.stdout)
