"""Chat templates that a base model can be given by name."""

from __future__ import annotations

import json
from typing import NamedTuple


class NamedTemplate(NamedTuple):
    before_role: str
    after_role: str
    end_token: str  # the usual one
    after_turn: str

    def source(self, end_token: str, *, with_bos: bool) -> str:
        """The end token is written in, so that the template means the same wherever it is used."""
        before, after, end = (
            json.dumps(text, ensure_ascii=False)
            for text in (self.before_role, self.after_role, end_token + self.after_turn)
        )
        return (
            "{{ bos_token }}" * with_bos
            + "{% for message in messages %}"
            + f"{{{{ {before} + message.role + {after} + message.content + {end} }}}}"
            + "{% endfor %}{% if add_generation_prompt %}"
            + f'{{{{ {before} + "assistant" + {after} }}}}'
            + "{% endif %}"
        )


NAMED_TEMPLATES = {
    "chatml": NamedTemplate("<|im_start|>", "\n", "<|im_end|>", "\n"),
    "llama3": NamedTemplate("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", ""),
    "zephyr": NamedTemplate("<|", "|>\n", "</s>", "\n"),
}
