PYTHON ?= python3
BIN := .venv/bin
PROTOC := .venv-generate/bin/python -m grpc_tools.protoc -Iproto \
	--plugin=protoc-gen-mypy=.venv-generate/bin/protoc-gen-mypy
PROTOS := $(wildcard proto/txcoord/v1/*.proto)

# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo shop test soak mutants lint docs bench targets generate pin clean

demo: .venv/ready
	$(BIN)/txcoord demo

# Needs PostgreSQL and MariaDB installed. ARGS=--serve keeps it running.
shop: .venv/ready
	$(BIN)/python -m examples.shop $(ARGS)

# Three workers keep two cores busy, as many tests wait for servers.
test: lint
	$(BIN)/pytest -q -n 3 $(ARGS)

# ARGS="--for 2h", or one part: ARGS="simulation --seeds 10000 --processes 2".
# docs/internals/simulation.md lists the parts, and says which run once, however long that takes.
soak: .venv/ready
	$(BIN)/python -m tests.soak $(ARGS)

mutants: .venv/ready
	$(BIN)/python -m tests.simulation mutants $(ARGS)

lint: .venv/ready .venv-generate/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against tests/integration/formats/b0cefd5/wire.binpb
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(PROTOC) --python_out=$$fresh --grpc_python_out=$$fresh --mypy_out=quiet:$$fresh $(PROTOS) && \
	diff -r -x '*.proto' -x '__*' -x py.typed $$fresh/txcoord/v1 proto/txcoord/v1 || \
	{ echo "The generated code is stale. Run: make generate"; exit 1; }

# A broken link or anchor is a warning, and any warning fails the build.
docs: .venv/ready
	$(BIN)/python -m sphinx -q -W -E -c docs . site
	@echo "Open site/index.html"

bench: .venv/ready
	$(BIN)/python -m bench $(ARGS)

# Rewrites the figures in docs/performance.md, which says what ARGS gives them all.
targets: .venv/ready
	$(BIN)/python -m bench targets docs/performance --seconds 3 $(ARGS)
	$(BIN)/python -m bench --sync-ms 2 --hop-ms 1 targets docs/performance \
		--row one-shot --row latency --row postgres --seconds 3 $(ARGS)
	$(BIN)/python -m bench table docs/performance --into docs/performance.md

generate: .venv-generate/ready
	$(PROTOC) --python_out=proto --grpc_python_out=proto --mypy_out=quiet:proto $(PROTOS)

# Keeps the versions already pinned; pass ARGS=--upgrade to move them.
pin: .venv/ready
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate --all-extras \
		--group dev pyproject.toml -o requirements/dev.txt $(ARGS)

clean:
	rm -rf .venv .venv-generate site

.venv/ready: requirements/dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-deps -r requirements/dev.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	@touch $@

.venv-generate/ready: requirements/generate.txt
	$(PYTHON) -m venv .venv-generate
	.venv-generate/bin/pip install -q --no-deps -r requirements/generate.txt
	@touch $@
