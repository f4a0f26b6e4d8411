#!/bin/sh
# Print the path of the interpreter that .python-version names.
# With an argument, check only that interpreter, and on failure say what to install.
version=$(cat "$(dirname "$0")/../.python-version")

print_if_matching() {
    "$1" -c "import ensurepip, sys; assert '%d.%d' % sys.version_info[:2] == '$version'; print(sys.executable)" \
        2>/dev/null && exit 0
}

if [ $# -gt 0 ]; then
    print_if_matching "$1"
    echo "fedtemper needs Python $version with venv: install it (for example: uv python install $version), or set PYTHON=/path/to/python$version" >&2
    exit 1
fi

for candidate in "python$version" python3 python "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python; do
    print_if_matching "$candidate"
done
if command -v uv >/dev/null; then
    uv python find --system "$version" 2>/dev/null || { uv python install "$version" >&2 && uv python find --system "$version"; }
fi
