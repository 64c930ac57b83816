# Installing and packing.
#
# make install | uninstall   PREFIX=/usr/local   DESTDIR=a staging folder
# make dist                  build/dlm-VERSION.tar.gz
# make test-install          installs from this tree, that tarball and a git clone, and uses each copy
.PHONY: install uninstall dist test-install

PREFIX ?= /usr/local
# Not every shell expands the ~ in PREFIX=~/.local, and dlm.pc needs an absolute path.
ABSOLUTE_PREFIX = $(if $(filter-out /% ~%,$(firstword $(PREFIX))),$(CURDIR)/)$(PREFIX:~%=$(HOME)%)

install uninstall: export INSTALL_ROOT = $(DESTDIR)$(ABSOLUTE_PREFIX)
install: export INSTALL_PREFIX = $(ABSOLUTE_PREFIX)
install: export LIBRARY_FLAGS = $(strip -fopenmp $(SANITIZERS) $(LINK_FLAGS) $(LIBS))
install: all
	@scripts/install $(BUILD) $(VERSION) $$($(CXX) $(FLAGS) -MM -x c++ include/dlm/dlm.h | \
	  tr ' ' '\n' | sed 's|^\./||' | grep -E '^(engine|ops|data)/.*\.h$$' | sort -u)
uninstall:
	@scripts/install --remove

DIST := $(BUILD)/dlm-$(VERSION).tar.gz
dist:
	@scripts/dist $(DIST) $(COMMIT)

# With ccache, the two other copies take every object from the cache, unless a source or a flag differs.
test-install: all dist python
	DLM_MAKE="$(MAKE)" DLM_CXX="$(CXX)" DLM_DIST=$(DIST) $(PYTHON) -m pytest -q tests/scripts/install_test.py $(PYTEST_FLAGS)
