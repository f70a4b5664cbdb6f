"""The chart of docs/performance.md, as SVG."""

from collections.abc import Mapping

# Colour-blind readers can tell these apart too.
COLOURS = {"3720": "#e69f00", "4000": "#0072b2", "5010": "#009e73", "5020": "#cc79a7", "6010": "#56b4e9"}
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 600, 100, 90, 72, 14, 10

Ratios = Mapping[tuple[str, str], float]


def draw(ratios: Ratios, same_tiles: Ratios) -> str:
    """A bar for each (workload, platform), and a line at 1. A dot marks the ratio when both have our tiles."""
    scale = (WIDTH - LEFT - RIGHT) / max(1, *ratios.values(), *same_tiles.values())
    labels_at, one = WIDTH - RIGHT + 8, LEFT + scale
    parts, y, last = [], TOP, None
    for (name, platform), ratio in ratios.items():
        if name != last:
            y, last = y + GAP, name
            parts.append(f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{name}</text>')
        parts += [
            f'<rect x="{LEFT}" y="{y}" width="{ratio * scale:.1f}" height="{BAR - 1}" fill="{COLOURS[platform]}"/>',
            f'<text x="{labels_at}" y="{y + 11}">{ratio:.2f} on {platform}</text>',
        ]
        if alike := same_tiles.get((name, platform)):
            parts.append(f'<circle cx="{LEFT + alike * scale:.1f}" cy="{y + BAR / 2 - 0.5}" r="3"/>')
        y += BAR
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 28}" '
            'font-family="sans-serif" font-size="11">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="12" y="24" font-size="14" font-weight="bold">'
            "Estimated latency: jax-npu over Intel's own route</text>",
            '<text x="12" y="44">Estimates by Intel\'s NPU compiler, not timings. Shorter is better.</text>',
            '<text x="12" y="58">A dot is the ratio when Intel\'s route is given the same NPU_TILES.</text>',
            *parts,
            f'<path d="M{one:.1f} {TOP + 4}V{y + 4}" stroke="black" stroke-dasharray="3"/>',
            f'<text x="{one:.1f}" y="{y + 18}" text-anchor="middle">Intel\'s route = 1</text>',
            "</svg>\n",
        ]
    )
