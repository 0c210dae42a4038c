"""Rewrites the files that are generated from the code or the committed record: python -m tests.kit.renew"""

import json
import re

from circuit_claims.files import SUITE
from circuit_claims.record.reading import read_record
from circuit_claims.record.schema import schema
from circuit_claims.views import table as verdict_table

RECORD = SUITE / "docs" / "smollm2-360m.record.json"
TABLE = re.compile(r"(?<=<!-- table -->\n```text\n).*?(?=\n```)", re.DOTALL)


def table():
    return "\n".join(verdict_table.table(read_record(RECORD).runs, ["source"], width=120))


if __name__ == "__main__":
    (SUITE / "docs" / "record.schema.json").write_text(json.dumps(schema(), indent=1) + "\n")
    readme = SUITE / "README.md"
    readme.write_text(TABLE.sub(lambda _: table(), readme.read_text(encoding="utf-8")), encoding="utf-8")
