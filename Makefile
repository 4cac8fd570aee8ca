# make              build/baton (`make setup` installs the packages it needs on Debian or Ubuntu)
# make run          set up, build and serve MODEL=..., or a model that suits the machine; OPTIONS=... go to `baton serve`
# make test         set up, build and run every test that needs no GPU (test-unit and test-e2e are its halves)
# make test-gpu     the same for the tests that need a card; with MODEL=FILE, those that check that model
# make install      into DESTDIR and PREFIX (/usr/local)
# make deb          build/baton_VERSION_ARCH.deb
# make fuzz-NAME    tests/fuzz/NAME_fuzz.c under libFuzzer, for FUZZ_SECONDS=60, seeded from tests/fuzz/NAMEs/
# make tidy         clang-tidy, on FILES=... or on everything
#
# CUDA=0            leave out the GPU back end, even if nvcc is found
# CUDA=emulated     run its kernels on the CPU, for tests (see tests/emulator)
# CUDA_ARCHS="90a"  the cards to compile for (default: the visible ones, else all that are supported)
# SANITIZE=address,undefined or thread: a CPU build in a folder of its own
#
# Sources are found by wildcard. One C test is built by its name: make build/tests/unit/parallel_test

comma := ,
BUILD ?= build$(if $(filter emulated,$(CUDA)),/emulated)$(if $(SANITIZE),/$(subst $(comma),-,$(SANITIZE)))
CCACHE := $(shell command -v ccache)
ifeq ($(origin CC),default)
CC := $(CCACHE) gcc
endif
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
CUDA ?= $(if $(SANITIZE),0,$(if $(and $(NVCC),$(wildcard engine/cuda/*.cu)),1,0))

PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/.*BATON_VERSION "\(.*\)"/\1/p' common/version.h)
COMMIT := $(or $(if $(wildcard .git),$(shell git describe --always --dirty --exclude '*' 2>/dev/null)),unknown)
DESCRIPTION = commit $(COMMIT), $(if $(filter 1,$(CUDA)),CUDA for $(addprefix sm_,$(CUDA_ARCHS:sm_%=%)),CPU only)
SETUP := $(if $(filter setup run test test-gpu deb,$(MAKECMDGOALS)),setup)

CFLAGS ?= -O2 -g
BATON_CPPFLAGS := -I. -isystem $(BUILD)/generated -D_GNU_SOURCE
BATON_CFLAGS := -std=gnu11 -pthread -Wall -Wextra -Werror -Wno-missing-field-initializers -fstack-protector-strong
STATIC_LIBRARIES := nng mbedtls mbedx509 mbedcrypto lmdb protobuf-c event_openssl event_pthreads event \
	ssl crypto pcre2-8 utf8proc json-c xxhash zstd z edit tinfo bsd md
# proto/socket.c explains the wrappers.
WRAPPED := nni_plat_errno nni_aio_begin nng_stream_recv nng_stream_send nni_pipe_send nni_msgq_aio_put nni_msg_alloc nni_zalloc
BATON_LIBRARIES := $(STATIC_LIBRARIES:%=-l:lib%.a) -lm -static-libgcc $(WRAPPED:%=-Wl,--wrap=%)
ifdef SANITIZE
BATON_CFLAGS += -fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer
endif

find = $(sort $(shell find $(wildcard $(1)) -name '$(2)'))
objects = $(patsubst %,$(BUILD)/objects/%.o,$(1))
PROTOS := $(wildcard proto/*.proto)
GENERATED := $(PROTOS:%.proto=$(BUILD)/generated/%.pb-c.c)
SOURCES := $(filter-out engine/cuda/%,$(call find,common proto engine statestore node router,*.c)) $(GENERATED)

ifneq ($(CUDA),0)
CUDA_HOME ?= $(abspath $(dir $(realpath $(NVCC)))..)
VISIBLE_ARCHS := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
	sed -n 's/^\([0-9]*\)\.\([0-9]\)$$/\1\2/p' | sed 's/^90$$/90a/'))
CUDA_ARCHS ?= $(or $(VISIBLE_ARCHS),80 89 90a 100 120)
# The PTX of sm_80 lets the driver compile for cards that came later.
GENCODE := $(foreach arch,$(patsubst 90,90a,$(CUDA_ARCHS:sm_%=%)),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	$(if $(filter 80 sm_80,$(CUDA_ARCHS)),-gencode arch=compute_80$(comma)code=compute_80)
NVCCFLAGS ?= -O3 -lineinfo
BATON_NVCCFLAGS := -std=c++17 $(GENCODE) -Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror,-Wno-missing-field-initializers
BATON_CPPFLAGS += -DBATON_CUDA -isystem $(CUDA_HOME)/include
BATON_LIBRARIES += -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib -lcudart_static -l:libstdc++.a
SOURCES += $(call find,engine/cuda,*.c) $(call find,engine/cuda,*.cu)
GPU_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/gpu/*_test.c))
endif

UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/*_test.c))
UNIT_SUPPORT := $(call objects,$(filter-out %_test.c,$(wildcard tests/unit/*.c)))
GPU_SUPPORT := $(call objects,$(filter-out %_test.c,$(wildcard tests/gpu/*.c tests/gpu/*.cu)))
COMPILE := $(CC) $(BATON_CPPFLAGS) $(CPPFLAGS) $(BATON_CFLAGS) $(CFLAGS)
COMPILE_CUDA := $(CCACHE) $(NVCC) $(BATON_CPPFLAGS) $(BATON_NVCCFLAGS) $(NVCCFLAGS)
ifeq ($(CUDA),emulated)
SOURCES += $(wildcard tests/emulator/*.cu)
BATON_LIBRARIES := $(filter-out -lcudart_static,$(BATON_LIBRARIES))
COMPILE_CUDA := $(CCACHE) $(CXX) -x c++ -Itests/emulator $(BATON_CPPFLAGS) $(CPPFLAGS) -std=c++17 -O2 -mf16c \
	$(filter-out -std=% -fstack-%,$(BATON_CFLAGS)) -fno-strict-aliasing -Wno-unknown-pragmas -Wno-maybe-uninitialized
endif
LINK = $(CC) $(BATON_CFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(BATON_LIBRARIES)

.PHONY: all setup run test test-unit test-e2e test-gpu gpu-tests tidy install deb clean FORCE
.SECONDARY:
.DELETE_ON_ERROR:
MAKEFLAGS += --no-builtin-rules -j$(shell nproc)

all: $(BUILD)/baton

setup:
	@deploy/install-packages.sh $(if $(filter test test-gpu,$(MAKECMDGOALS)),python3-venv)

$(BUILD)/baton: $(call objects,$(wildcard cli/*.c)) $(BUILD)/libbaton.a
	@echo "link $@"
	@$(LINK)

$(BUILD)/libbaton.a: $(call objects,$(SOURCES)) $(BUILD)/SOURCES.setting
	@rm -f $@ && $(AR) qcsT $@ $(filter %.o,$^)

$(BUILD)/objects/%.c.o: %.c $(BUILD)/COMPILE.setting | $(GENERATED)
	@echo "cc   $<" && mkdir -p $(@D)
	@$(COMPILE) -MD -MP -c $< -o $@

$(call objects,router/api/admin.c): router/api/status.html

# Instrumented, the vector kernels make every test tens of times slower. The portable set has the same body and stays
# instrumented; unoptimised, it does not take minutes to compile.
ifdef SANITIZE
$(BUILD)/objects/engine/cpu/kernels_avx%.c.o: private COMPILE += -fno-sanitize=all
$(BUILD)/objects/engine/cpu/kernels_portable.c.o: private COMPILE += -O0
endif

$(BUILD)/objects/%.cu.o: %.cu $(BUILD)/COMPILE_CUDA.setting | $(SETUP)
	@echo "nvcc $<" && mkdir -p $(@D)
	@$(COMPILE_CUDA) -MD -MP -MF $(@:.o=.d) -c $< -o $@

# Included as "proto/NAME.pb-c.h"; one .proto imports another as "proto/NAME.proto".
$(BUILD)/generated/%.pb-c.c $(BUILD)/generated/%.pb-c.h: %.proto | $(SETUP)
	@mkdir -p $(BUILD)/generated
	@command -v protoc-c >/dev/null || { echo 'protoc-c is missing: run `make setup`'; false; }
	@protoc-c --c_out=$(BUILD)/generated $<

$(BUILD)/objects/cli/main.c.o: $(BUILD)/generated/build_description.h
$(BUILD)/generated/build_description.h: $(BUILD)/DESCRIPTION.setting
	@mkdir -p $(@D) && echo '#define BUILD_DESCRIPTION "$(DESCRIPTION)"' > $@

# Holds a variable's value, and is touched only when that changes, so that other flags rebuild what they affect.
$(BUILD)/%.setting: FORCE
	@mkdir -p $(@D) && echo '$($*)' | cmp -s - $@ || echo '$($*)' > $@

$(BUILD)/tests/unit/%: $(BUILD)/objects/tests/unit/%.c.o $(UNIT_SUPPORT) $(BUILD)/libbaton.a
	@mkdir -p $(@D) && $(LINK)

$(BUILD)/tests/fuzz/%: $(BUILD)/objects/tests/fuzz/%.c.o $(UNIT_SUPPORT) $(BUILD)/libbaton.a
	@mkdir -p $(@D) && $(LINK) -fsanitize=fuzzer

# New inputs go to the first folder, under build/.
fuzz-%:
	$(MAKE) CC="$(CCACHE) clang" BUILD=build/fuzz SANITIZE=fuzzer-no-link,address,undefined build/fuzz/tests/fuzz/$*_fuzz
	mkdir -p build/fuzz/$*s && build/fuzz/tests/fuzz/$*_fuzz -artifact_prefix=build/fuzz/ \
		-max_total_time=$(or $(FUZZ_SECONDS),60) build/fuzz/$*s $(wildcard tests/fuzz/$*s)

$(BUILD)/tests/tools/%: $(BUILD)/objects/tests/tools/%.c.o $(BUILD)/libbaton.a
	@mkdir -p $(@D) && $(LINK)

SIMULATIONS := $(BUILD)/tests/tools/simulate_fleet $(BUILD)/tests/unit/fleet_simulation_test
$(SIMULATIONS): $(call objects,$(wildcard tests/simulation/*.c) cli/mooncake.c)
$(SIMULATIONS): private BATON_LIBRARIES := $(BUILD)/libbaton.a $(BATON_LIBRARIES)

$(BUILD)/tests/gpu/%: $(BUILD)/objects/tests/gpu/%.c.o $(GPU_SUPPORT) $(UNIT_SUPPORT) $(BUILD)/libbaton.a
	@mkdir -p $(@D) && $(LINK)

run_each = status=0; for program in $(1); do $$program || status=1; done; exit $$status

VENV := build/venv
PYTEST := $(VENV)/bin/python -m pytest -q --baton=$(BUILD)/baton $(PYTEST_FLAGS)

$(VENV)/installed: tests/requirements.txt | $(SETUP)
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

test: test-unit test-e2e

E2E_NEEDS := $(BUILD)/baton $(patsubst %.c,$(BUILD)/%,$(wildcard tests/tools/*.c)) $(VENV)/installed

test-e2e: $(E2E_NEEDS)
	$(PYTEST)

test-unit: $(UNIT_TESTS)
	@$(call run_each,$^)

gpu-tests: $(GPU_TESTS)

test-gpu: $(GPU_TESTS) $(E2E_NEEDS)
	@[ $(CUDA) = 1 ] || { echo 'make test-gpu needs the CUDA toolkit: put nvcc on the PATH'; false; }
ifdef MODEL
	$(BUILD)/tests/gpu/agreement_test --source '$(MODEL)'
	$(PYTEST) --device=cuda:0 --model='$(MODEL)' tests/e2e/test_any_model.py tests/e2e/test_resume.py
else
	@$(call run_each,$(GPU_TESTS))
	$(PYTEST) --device=cuda:0
endif

run: $(BUILD)/baton
	@exec $(if $(MODEL),$< serve -m '$(MODEL)',deploy/first-run.sh $<) $(OPTIONS)

# clang-tidy reads the kernels as the emulator does, as plain C++, and without its path analysis, which takes up to a
# minute on each.
TIDY_ROOTS := cli common proto engine statestore node router tests
FILES ?= $(filter-out $(if $(filter 1,$(CUDA)),,engine/cuda/% tests/gpu/% %.cu),\
	$(call find,$(TIDY_ROOTS),*.c) $(call find,$(TIDY_ROOTS),*.cu))
tidy: $(addprefix tidy/,$(FILES))

tidy/%.c: $(GENERATED) $(BUILD)/generated/build_description.h
	@echo "tidy $*.c"
	@clang-tidy --quiet $*.c -- $(BATON_CPPFLAGS) -std=gnu11 -fno-caret-diagnostics

tidy/%.cu:
	@echo "tidy $*.cu"
	@clang-tidy --quiet --checks='-clang-analyzer-*' $*.cu -- \
		-x c++ -Itests/emulator $(BATON_CPPFLAGS) -std=c++17 -mf16c -w -fno-caret-diagnostics

install: $(BUILD)/baton
	install -D -s $< $(DESTDIR)$(PREFIX)/bin/baton
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/baton tests/tiny/tiny.gguf
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/doc/baton README.md CHANGELOG.md LICENSE
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/doc/baton/docs docs/*.md
	install -d $(DESTDIR)$(PREFIX)/lib/systemd/system
	for unit in deploy/systemd/*.service; do \
		sed 's|/usr/bin/baton|$(PREFIX)/bin/baton|' $$unit > $(DESTDIR)$(PREFIX)/lib/systemd/system/$${unit##*/}; done

PACKAGE_ROOT := $(BUILD)/package
deb: DESTDIR := $(PACKAGE_ROOT)
deb: PREFIX := /usr
deb: install
	install -d -m 755 $(PACKAGE_ROOT)/DEBIAN
	sed -e 's/@VERSION@/$(VERSION)/' -e "s/@ARCHITECTURE@/$$(dpkg --print-architecture)/" \
		-e "s/@GLIBC@/$$(objdump -T $(BUILD)/baton | grep -o 'GLIBC_[0-9.]*' | cut -c7- | sort -V | tail -n 1)/" \
		deploy/debian-control > $(PACKAGE_ROOT)/DEBIAN/control
	dpkg-deb --root-owner-group --build $(PACKAGE_ROOT) $(BUILD)
	rm -r $(PACKAGE_ROOT)

clean:
	rm -rf build

-include $(if $(wildcard $(BUILD)/objects),$(call find,$(BUILD)/objects,*.d))
