"""An evaluation as one page, with no scripts and nothing to fetch."""

from __future__ import annotations

import jinja2

from gpuready.base.commands import short_path
from gpuready.base.console import printable
from gpuready.report.evaluation import HEADERS, LEGEND, TITLES, Evaluation

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Evaluation: {{ result.verdict }}</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; padding: 0 1em; max-width: 80em }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 2em }
h3, h4 { font-size: .9em; margin: .5em 0 .2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3em 1.6em .3em 0; border-bottom: 1px solid #8884 }
section { border-top: 1px solid #8884; padding: .6em 0 1.2em }
pre { font-size: 13px; margin: 0; padding: .5em; background: #8881; max-height: 22em;
  overflow: auto; white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: plaintext }
.answers { display: grid; grid-template-columns: repeat(auto-fit, minmax(17em, 1fr)); gap: 1em }
.quiet { color: #777; font-weight: normal } summary { cursor: pointer }
.checks { font-size: .85em; margin: .3em 0 } .checks span { margin-right: .8em }
.better { color: #1a8a3c } .worse { color: #d3302f } .mixed, .unclear { color: #b27300 }
</style>
<h1>Base against tuned: <span class="{{ result.verdict }}">{{ result.verdict }}</span></h1>
<p>{{ result.summary }}</p>
<table>
<tr>{% for header in headers %}<th>{{ header }}{% endfor %}
{% for measure in result.measures %}
<tr>{% for cell in measure.cells[:-1] %}<td>{{ cell }}{% endfor %}
<td class="{{ measure.verdict }}">{{ measure.verdict }}
{% endfor %}
</table>
<p class="quiet">{{ legend }}<br>
{{ path(result.adapter) }} on {{ result.model }}, with {{ path(result.data) }},
on {{ result.device }} at {{ result.time }}.
{% if result.max_new_tokens %}Answers are greedy, up to {{ result.max_new_tokens }} tokens.
{% endif %}</p>
{% for note in result.notes %}<p>Note: {{ note }}</p>
{% endfor %}
<h2>The rows, worst first</h2>
{% for row in result.rows %}
<section>
<h3>Line {{ row.line }} <span class="quiet">loss {{ "%.3f" % row.base.loss }} to
{{ "%.3f" % row.tuned.loss }}</span></h3>
{% if row.prompt[:-1] %}
<details><summary class="quiet">Earlier messages</summary>
{% for role, text in row.prompt[:-1] %}<h4>{{ role }}</h4><pre>{{ text }}</pre>{% endfor %}
</details>
{% endif %}
{% for role, text in row.prompt[-1:] %}<h4>{{ role }}</h4><pre>{{ text }}</pre>{% endfor %}
<div class="answers">
<div><h4>{{ "reference" if row.prompt else "text" }}</h4><pre>{{ row.reference }}</pre>
{% if row.expected %}<p class="checks quiet">the guard should {{ row.expected }} it</p>{% endif %}
</div>
{% for name, attempt in (("base", row.base), ("tuned", row.tuned)) if attempt.answer is not none %}
<div><h4>{{ name }}</h4><pre>{{ attempt.answer }}</pre>
<p class="checks">{% for check, passed in attempt.checks.items() %}
<span class="{{ "better" if passed else "worse" }}">
{{- "✓" if passed else "✗" }}&nbsp;{{ titles[check] }}</span>
{% endfor %}</p></div>
{% endfor %}
</div>
</section>
{% endfor %}
</html>
"""


def render(result: Evaluation) -> str:
    page = jinja2.Template(
        _PAGE, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    return printable(
        page.render(result=result, headers=HEADERS, legend=LEGEND, titles=TITLES, path=short_path)
    )
