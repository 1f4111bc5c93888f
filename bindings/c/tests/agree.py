"""Prints a C program that compiles and passes only if sidelane.h and the Rust side agree.

It has the Rust side's constants, structures and functions as C would write them, for the compiler
to hold against the header. When run, it calls each function with nothing but nulls and zeros.
"""

import re
from collections.abc import Iterator
from pathlib import Path

CRATE = Path(__file__).parent.parent
HEADER = re.sub(
    r"/\*.*?\*/", "", (CRATE / "include/sidelane.h").read_text(), flags=re.DOTALL
)
SOURCES = "".join(path.read_text() for path in sorted(CRATE.glob("src/*.rs")))
RUST = re.sub(r"//.*|<'\w+>|(?<=&)'\w+ |sidelane::", "", SOURCES)
TESTS = "".join(path.read_text() for path in CRATE.glob("tests/suite/*.c"))

TYPES = {
    "": "void",
    "bool": "bool",
    "c_char": "char",
    "c_int": "int",
    "c_void": "void",
    "i64": "int64_t",
    "u32": "uint32_t",
    "u64": "uint64_t",
    "usize": "size_t",
    "Data": "void const *",
    "Id<Responder>": "sidelane_responder_id",
    "Offered": "sidelane_buffer *",
    "Text": "char const *",
    # They change behind a shared reference.
    "&Endpoint": "sidelane_endpoint *",
    "&Runtime": "sidelane_runtime *",
}
WRAPPERS = {
    r"Option<(.*)>|Id<(.*)>": "{}",
    r"(?:Out|Box)<(.*)>|[&*]mut (.*)": "{} *",
    r"&(.*)|\*const (.*)": "{} const *",
}
# Nothing in these can panic.
UNGUARDED = {"version", "strerror", "last_error", "string_free", "listener_address"}
UNGUARDED |= {"buffer_data", "buffer_mutable_data", "buffer_size", "window_size"}
UNGUARDED |= {"remote_size", "remote_rights"}


def c_type(rust: str) -> str:
    rust = rust.strip()
    if rust in TYPES:
        return TYPES[rust]
    for pattern, form in WRAPPERS.items():
        if found := re.fullmatch(pattern, rust):
            return form.format(c_type(found[1] or found[2]))
    return "sidelane" + re.sub(r"[A-Z]", lambda capital: "_" + capital[0].lower(), rust)


def members(text: str) -> list[tuple[str, str]]:
    """The names and C types of parameters or fields."""
    return [(name, c_type(rust)) for name, rust in re.findall(r"(\w+): ([^,]+)", text)]


def signature(name: str, parameters: str, result: str) -> str:
    types = ", ".join(kind for _, kind in members(parameters))
    return f"{c_type(result)} {name}({types or 'void'})"


def constants() -> Iterator[str]:
    values = dict(re.findall(r"const (\w+): \w+ = (-?\d+);", RUST))
    for name in re.findall(r"SIDELANE_(\w+)(?: = -?\d| \d| INT64_C)", HEADER):
        if not name.startswith("VERSION"):
            yield f'_Static_assert(SIDELANE_{name} == {values[name]}, "{name}");'


def structures() -> Iterator[str]:
    pattern = r"#\[repr\(C\)\]\n(?:#.*\n)*pub struct (\w+) \{([^}]*)\}"
    fields = {c_type(name): members(body) for name, body in re.findall(pattern, RUST)}
    for name in re.findall(r"typedef struct (\w+) \{\n", HEADER):
        mirror = f"struct rust_{name}"
        yield f"{mirror} {{ {' '.join(f'{kind} {field};' for field, kind in fields[name])} }};"
        yield f'_Static_assert(sizeof({name}) == sizeof({mirror}), "{name}");'
        for field, kind in fields[name]:
            place = f"offsetof({name}, {field}) == offsetof({mirror}, {field})"
            same = f"_Generic((({name} *)0)->{field}, {kind}: 1, default: 0)"
            yield f'_Static_assert({place} && {same}, "{name}.{field}");'


def callbacks() -> Iterator[str]:
    pattern = r'type (\w+) =\s+extern "C" fn\(([^)]*)\)(?: -> (\w+))?;'
    for name, parameters, result in re.findall(pattern, RUST):
        yield f"typedef {signature(f'(*{c_type(name)})', parameters, result)};"


def functions() -> Iterator[str]:
    pattern = r'extern "C" fn (sidelane_\w+)\(([^)]*)\)(?: -> ([^{]*))? ?\{\n(.*?)\n\}'
    exported = re.findall(pattern, RUST, flags=re.DOTALL)
    differing = {name for name, *_ in exported} ^ set(
        re.findall(r"(sidelane_\w+)\(", HEADER)
    )
    assert not differing, f"only one side has {differing}"
    calls = []
    for name, parameters, result, body in exported:
        is_guarded = re.search(r"\b(guard\w*|free|on_\w+|sidelane_\w+_with)\(", body)
        assert is_guarded or name.removeprefix("sidelane_") in UNGUARDED, (
            f"{name} has no guard"
        )
        assert f"{name}(" in TESTS, f"no test calls {name}"
        yield f"{signature(name, parameters, result)};"
        call = (
            f"{name}({', '.join(f'({kind}){{0}}' for _, kind in members(parameters))})"
        )
        if c_type(result) == "int":
            call = f"assert({call} == SIDELANE_{'OK' if name.endswith('_free') else 'ERR_INVALID'})"
        calls.append(f"    {call};")
    yield from ["int main(void) {", *calls, "}"]


print("#include <sidelane.h>\n#include <assert.h>")
print(*constants(), *callbacks(), *structures(), *functions(), sep="\n")
