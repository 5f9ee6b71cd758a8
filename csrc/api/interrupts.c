// Holds the process's check for interrupts.
#include "pcops/interrupts.h"

static bool (*_Atomic current_check)(void);

void pcops_set_interrupt_check(bool (*check)(void)) { current_check = check; }

bool pcops_interrupted(void) {
  bool (*check)(void) = current_check;
  return check && check();
}
