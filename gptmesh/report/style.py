"""The report's style sheet."""

_COLOURS = ("#2f74d0", "#e0701a", "#1f9d6b", "#c8459b", "#8462d9", "#a88a0c", "#169bb0", "#d6453d")


def colour_class(run_index: int) -> str:
    return f"run{run_index % len(_COLOURS)}"


STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2330;
        --faint: #636d7e; --rule: #e3e6eb }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151b; --card: #1b2029; --ink: #e4e8ef; --faint: #97a1b2; --rule: #2d3441 }
}
* { box-sizing: border-box }
body { max-width: 1200px; margin: 0 auto; padding: 32px 24px 64px; background: var(--page);
       color: var(--ink); font: 15px/1.5 system-ui, sans-serif }
h1 { margin: 0 0 8px; font-size: 26px }
h2 { margin: 36px 0 12px; font-size: 18px }
h3 { margin: 0 0 8px; font-size: 14px }
h1, h3, figcaption, .run, td, th { overflow-wrap: anywhere }
small, summary, .note { color: var(--faint); font-size: 13px; font-weight: 400 }
summary { margin: 12px 0 8px; cursor: pointer }
.legend { position: sticky; top: 0; display: flex; flex-wrap: wrap; gap: 4px 20px;
          padding: 8px 0; background: var(--page) }
.run::before { content: ""; display: inline-block; width: 10px; height: 10px; margin-right: 7px;
               border-radius: 3px; background: var(--run) }
.cards { display: grid; gap: 14px; margin-bottom: 14px;
         grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)) }
.cards.samples { grid-template-columns: repeat(auto-fit, minmax(min(320px, 100%), 1fr)) }
figure, article, .table { margin: 0; padding: 14px 16px; overflow-x: auto; background: var(--card);
                          border: 1px solid var(--rule); border-radius: 10px }
figure.wide { grid-column: 1 / -1 }
figure.wide svg { min-width: 720px }
figcaption { font-size: 14px; font-weight: 600 }
svg { display: block; width: 100% }
svg text { fill: var(--faint); font-size: 12px }
svg line { stroke: var(--rule) }
svg polyline, svg .gap { fill: none; stroke: var(--run); stroke-width: 1.5; stroke-linejoin: round }
svg polyline { opacity: .8 }
svg circle { fill: var(--card); stroke: var(--run); stroke-width: 1.5 }
svg .behind polyline { stroke-width: 1; opacity: .45 }
svg .validation polyline { stroke-width: 2.2 }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { min-width: 7em; padding: 5px 10px; text-align: right }
th:first-child { text-align: left }
tbody th { color: var(--faint); font-weight: 400 }
tbody tr { border-top: 1px solid var(--rule) }
pre { margin: 0 0 10px; font: 13px/1.5 ui-monospace, monospace; white-space: pre-wrap;
      overflow-wrap: anywhere }
.answers { margin-bottom: 14px }
.answers table { table-layout: fixed; min-width: 640px }
.answers th, .answers td { text-align: left; vertical-align: top }
.answers th:nth-child(n + 4) { width: 9em }
.answers pre { max-height: 15em; margin: 0; overflow-y: auto }
mark { background: color-mix(in srgb, var(--run) 20%, transparent); color: inherit }
""" + "".join(f".run{index} {{ --run: {colour} }}\n" for index, colour in enumerate(_COLOURS))
