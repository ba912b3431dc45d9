# Source this from the repository root. It activates .venv, installing the tested versions when they have changed.
# The tools for testing come too, unless SWIFT_PACKAGE is set to `.`.
[ -x .venv/bin/python ] || python3 -m venv .venv
source .venv/bin/activate
package=${SWIFT_PACKAGE:-.[dev]}
wanted="$package $(cat requirements/*.txt pyproject.toml | cksum)"
if ! grep -qxF "$wanted" .venv/installed 2>/dev/null; then
    python -m pip install --constraint requirements/pins.txt --editable "$package"
    echo "$wanted" > .venv/installed
fi
