# make port PORT=folder   build/port/FOLDER/dlm: the program with the device that the folder's .cpp files define.
#
# The folder may hold a port.mk, to add to PORT_FLAGS, PORT_LIBS or PORT_OBJECTS.
PORT ?= examples/device
PORT_FOLDER := $(patsubst $(CURDIR)/%,%,$(abspath $(PORT)))
PORT_PROGRAM := $(BUILD)/port/$(notdir $(PORT_FOLDER))/dlm
PORT_OBJECTS := $(call objects,$(sort $(wildcard $(PORT_FOLDER)/*.cpp)))
-include $(PORT_FOLDER)/port.mk

ifneq ($(and $(filter port,$(MAKECMDGOALS)),$(if $(PORT_OBJECTS),,missing)),)
  $(error PORT=$(PORT) holds no .cpp file)
endif

$(PORT_OBJECTS): private FLAGS += $(PORT_FLAGS)
$(PORT_PROGRAM): private LIBS += $(PORT_LIBS)
$(PORT_PROGRAM): $(LIBRARY_OBJECTS) $(DEVICE_OBJECTS) $(PORT_OBJECTS) $(CLI_OBJECTS) $(SIMD_OBJECTS) \
                 | $(BUILD)/port/$(notdir $(PORT_FOLDER))
	$(LINK)

$(BUILD)/port/$(notdir $(PORT_FOLDER)):
	@mkdir -p $@

.PHONY: port
port: $(PORT_PROGRAM)
test-python: $(PORT_PROGRAM)
