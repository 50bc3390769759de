import re

from tests.release.public import PINNED, surface


def test_the_public_api_and_flags_are_as_promised():
    """Nothing in the file may go or change. After an addition, run `python -m tests.release.public`."""
    assert surface() == PINNED.read_text()


def offers(text):
    """Each name with its owner, and the arguments or choices that it has."""
    found, owner = {}, ""
    for line in filter(str.strip, text.splitlines()):
        name, _, rest = re.sub(r"^\s*class ", "", line).strip().replace("(", " ", 1).partition(" ")
        owner = owner if line.startswith(" ") else line.partition("(")[0] if name != "specc" else line
        found.setdefault((owner if owner.startswith("specc ") else "", name), set()).update(
            re.findall(r"[a-z_]\w*", rest)
        )
    return found


def test_the_first_release_s_names_are_still_there():
    first, now = offers((PINNED.parent / "format1/public.txt").read_text()), offers(surface())
    lost = {key: words - {"default"} - now.get(key, set()) for key, words in first.items()}
    assert first.keys() <= now.keys() and not any(lost.values()), {key: words for key, words in lost.items() if words}
