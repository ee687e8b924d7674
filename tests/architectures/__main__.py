"""Tries the named architectures, or tries all of them and writes docs/architectures.md."""

import sys
import warnings

import transformers

from tests.architectures.building import NAMES
from tests.architectures.examining import examine
from tests.architectures.page import write_page
from tests.helpers import ROOT

warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()

examinations = []
for name in sys.argv[1:] or NAMES:
    found = examine(name)
    examinations.append(found)
    print(name, found.failure or " | ".join(map(": ".join, (found.packing, found.sharing))), flush=True)
if not sys.argv[1:]:
    (ROOT / "docs/architectures.md").write_text(write_page(examinations))
if wrong := [each.name for each in examinations if each.is_wrong()]:
    sys.exit(f"batchspec accepts these and is wrong: {', '.join(wrong)}")
