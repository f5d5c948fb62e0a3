"""Takes out of an error's text what a user would not want to post: names, addresses, paths and secrets."""

import contextlib
import os
import pwd
import re
import socket

from framework.distributed.world import World
from framework.report.printable import printable

_NAMING = ("USER", "LOGNAME", "HOSTNAME", "MASTER_ADDR")
_SECRET = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 6  # such variables also hold switches, as TOKENIZERS_PARALLELISM=false does
_PLACES = (
    r"\b\w+://\S+",  # a URL
    r"(?<![\w/])/(?!dev/shm\b)[\w.@+-]+/[^\s'\"(),:\]]*",  # a path
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b",  # an IPv4 address
    r"(?<![\w:])(?:[\da-f]{0,4}:){2,7}[\da-f]{1,4}(?!\w|:|\.\d)",  # an IPv6 address
)


def anonymous(text: str, world: World) -> str:
    """Returns the text without any rank's private words. Every rank calls this, with the same text."""
    found = [word for word in _private_words() if word.lower() in text.lower()]  # so no other secret is sent
    words = sorted({word for theirs in world.gather(found) for word in theirs}, key=len, reverse=True)
    # A host's name may have its domain after it.
    names = (rf"(?<![a-z\d]){re.escape(word)}(?![a-z\d])(?:\.[\w-]+)*" for word in words)
    return printable(re.sub("|".join((*names, *_PLACES)), "<hidden>", text, flags=re.IGNORECASE), keep="\n")


def _private_words() -> set[str]:
    host = socket.gethostname()
    words = {host, host.partition(".")[0], *(os.environ.get(name, "") for name in _NAMING)}
    with contextlib.suppress(KeyError):  # a container's user may have no name
        words.add(pwd.getpwuid(os.getuid()).pw_name)
    secrets = {value for name, value in os.environ.items() if _SECRET.search(name) and len(value) >= _SHORTEST_SECRET}
    return (words | secrets) - {""}
