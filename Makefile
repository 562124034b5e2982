# Everything is installed into $(VENV). Arguments go in ARGS: make demo ARGS=image.zarr/0
VENV = .venv
ARGS =
PYTHON ?= python3 python3.14 python3.13 python3.12 python3.11

python = $(VENV)/bin/python
stamp = $(VENV)/.installed

.PHONY: demo bench test lint install servers venv
.NOTPARALLEL:
.PRECIOUS: $(stamp)-%

demo: install
	$(VENV)/bin/damacy demo $(ARGS)

bench: install-bench
	$(VENV)/bin/damacy bench $(ARGS)

test: install-test servers
	$(python) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: install-lint
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(python) -m mypy

servers:
	bash .ci/servers

venv: $(VENV)/.created

install: $(stamp)

# Any extra of pyproject.toml: make install-cu13
install-%: $(stamp)-%
	@:

$(stamp)-%: $(stamp)
	$(python) .ci/install.py --extra $*
	@touch $@

$(stamp): pyproject.toml .ci/install.py $(VENV)/.created
	$(python) .ci/install.py
	@touch $@

$(VENV)/.created:
	@for candidate in $(PYTHON); do \
	  if "$$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
	    echo "$$candidate -m venv $(VENV)"; \
	    "$$candidate" -m venv $(VENV) && exit; \
	    echo "Could not create $(VENV). On Debian and Ubuntu: apt install python3-venv" >&2; \
	    exit 1; \
	  fi; \
	done; \
	echo "damacy needs Python 3.11 or newer, and found none among: $(PYTHON)" >&2; \
	echo "Install one, or name yours: make $(MAKECMDGOALS) PYTHON=/path/to/python" >&2; \
	exit 1
	@touch $@
