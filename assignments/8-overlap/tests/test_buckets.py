import pytest

from harness.checks import expect, remember
from minitrain import nn
from minitrain.engine.grouping import ChainLink, group_links

# A link is written as its parameter's name and size, "-" if it has none, and "!" if it is a unit by itself.
# The buckets hold 10, and "|" is where the cuts should be.
CASES = {
    "a4 b4 | c4 d4": remember("a link joins the group unless that would take it past the limit."),
    "a4 b6 | c1": remember("a group may be exactly as large as the limit."),
    "a30 | b2 | c30": remember("a link that is too large gets a group to itself, and no group is empty."),
    "- a30 - - | b7 -": remember(
        "a link without parameters never starts a group, and no group is without parameters."
    ),
    "a1 | b1! - | c1 d1": remember(
        "a link whose layer `is_unit` shares its group with no other weighted link."
    ),
    "- a1! | b1!": remember("links without parameters at the start join the first group."),
    "a6 b3 a6 c1 | d1": remember("a parameter that is in the group already adds nothing to its size."),
    "a30 a30": remember("a link that adds nothing never overflows a group."),
    "a6 | b6 | a6 | c6": remember("a parameter that is in an earlier group counts in full in a later one."),
}


@pytest.mark.parametrize("case", CASES)
def test_cuts(case):
    parameters, links = {}, []
    for word in case.replace("|", "").split():
        layer, name = nn.Layer(), word.rstrip("!")
        layer.is_unit = word.endswith("!")
        if name != "-":
            parameters.setdefault(name, nn.Parameter((int(name[1:]),), nn.init.constant(0)))
        links.append(ChainLink(word, layer, () if name == "-" else (parameters[name],), True))
    got = " | ".join(" ".join(link.name for link in group) for group in group_links(links, 10))
    expect(got == case, f"With buckets of 10, the groups are `{got}`, but should be `{case}`.", CASES[case])
