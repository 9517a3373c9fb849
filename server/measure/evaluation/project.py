"""A made-up software project in a temporary folder, for real commands to run on."""

import os
import random
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

NOUNS = [
    "account",
    "address",
    "badge",
    "basket",
    "batch",
    "booking",
    "branch",
    "budget",
    "bundle",
    "campaign",
    "carrier",
    "catalog",
    "channel",
    "claim",
    "contract",
    "coupon",
    "courier",
    "credit",
    "dealer",
    "deposit",
    "device",
    "dispute",
    "draft",
    "export",
    "filter",
    "gateway",
    "grant",
    "invoice",
    "journal",
    "label",
    "ledger",
    "license",
    "lookup",
    "member",
    "message",
    "meter",
    "notice",
    "offer",
    "parcel",
    "partner",
    "payment",
    "payout",
    "permit",
    "policy",
    "profile",
    "quota",
    "rating",
    "receipt",
    "refund",
    "region",
    "report",
    "review",
    "roster",
    "route",
    "schedule",
    "sensor",
    "session",
    "shipment",
    "signal",
    "statement",
    "stock",
    "supplier",
    "survey",
    "tariff",
    "tenant",
    "ticket",
    "token",
    "transfer",
    "vendor",
    "voucher",
    "wallet",
    "warehouse",
]
_VERBS = [
    "apply",
    "build",
    "check",
    "close",
    "count",
    "fetch",
    "load",
    "merge",
    "parse",
    "price",
    "queue",
    "rank",
    "scale",
    "send",
    "sort",
    "split",
    "store",
]
FOLDERS = [
    "adapters",
    "admin",
    "api",
    "core",
    "handlers",
    "helpers",
    "jobs",
    "models",
    "plugins",
    "schemas",
    "services",
    "storage",
    "views",
]
_UNITS = ["limit", "timeout", "size", "retries", "interval", "window", "margin", "depth"]
_STATEMENTS = (
    "{new} = [row for row in {old} if row.{field}_id is not None]",
    "{new} = sorted({old}, key=lambda row: row.{field}_date)",
    '{new} = store.lookup({old}, table="{field}")',
    "{new} = [row.{field} for row in {old}]",
    "{new} = group_by_{field}({old}, strict=True)",
)


@dataclass(frozen=True)
class Function:
    """A function with one named constant in it, whose value no model can guess."""

    name: str
    constant: str
    value: int
    text: str

    @property
    def assignment(self) -> str:
        return f"{self.constant} = {self.value}"


class Project:
    def __init__(self, folder: Path, seed: str) -> None:
        self.random = random.Random(seed)
        self._folder = folder.resolve()
        self.name = self.random.choice(NOUNS) + self.random.choice(["hub", "kit", "base", "flow"])
        self.root = self.random.choice(["/workspace/", "/srv/apps/", "/home/dev/code/"]) + self.name
        """Where the project appears to be, so that no output depends on the temporary folder's name."""
        self._values = iter(self.random.sample(range(200, 9999), 500))

    def value(self) -> int:
        """A number that nothing else in the project has."""
        return next(self._values)

    def pairs(self, first: list[str], second: list[str], count: int) -> list[str]:
        return [f"{one}_{other}" for one, other in self.random.sample(list(product(first, second)), count)]

    def function_names(self, count: int) -> list[str]:
        return self.pairs(_VERBS, NOUNS, count)

    def setting_names(self, count: int) -> list[str]:
        return [f"{noun}_{self.random.choice(_UNITS)}" for noun in self.random.sample(NOUNS, count)]

    def paths(self, count: int, directories: int) -> list[str]:
        """Of Python files, no two of which have the same name."""
        top = self.random.choice(["src", "app", "lib"])
        folders = [f"{top}/{name}" for name in self.random.sample(FOLDERS, directories)]
        return sorted(f"{self.random.choice(folders)}/{name}.py" for name in self.random.sample(NOUNS, count))

    def functions(self, count: int) -> list[Function]:
        return [
            self._function(*names) for names in zip(self.function_names(count), self.setting_names(count), strict=True)
        ]

    def _function(self, name: str, constant: str) -> Function:
        value, nouns = self.value(), self.random.sample(NOUNS, self.random.randint(4, 8))
        body = [
            self.random.choice(_STATEMENTS).format(new=f"{new}_rows", old=f"{old}_rows", field=nouns[0])
            for old, new in pairwise(nouns[1:])
        ]
        body.insert(self.random.randint(0, len(body)), f"{constant} = {value}")
        lines = [f'"""{name.replace("_", " the ").capitalize()}."""', *body, f"return {nouns[-1]}_rows[:{constant}]"]
        text = f"def {name}({nouns[1]}_rows):\n" + "".join(f"    {line}\n" for line in lines)
        return Function(name, constant, value, text)

    def write(self, path: str, text: str) -> None:
        file = self._folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")

    def run(self, command: str) -> str:
        """The output of a shell command of ours, with none of the user's own settings in force."""
        environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
            "HOME": str(self._folder),
            "LC_ALL": "C",
            "COLUMNS": "80",
            "GIT_CONFIG_NOSYSTEM": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        line = command.replace(self.root, '"$HOME"')
        done = subprocess.run(
            line, shell=True, cwd=self._folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output = done.stdout.decode().replace(str(self._folder), self.root)
        if done.returncode > 1:  # failing tests give 1
            raise OSError(f"the evaluation needs `{command}` to work here, but it said: {output}")
        return output


def source_of(functions: list[Function]) -> str:
    return "\n\n".join(function.text for function in functions)
