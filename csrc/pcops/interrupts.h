// Passes the interpreter's check for signals to the operators' binding. Neither links to the other.
#ifndef PCOPS_INTERRUPTS_H
#define PCOPS_INTERRUPTS_H

#include "pcops/core.h"

PCOPS_API void pcops_set_interrupt_check(bool (*check)(void));

// What that check answers, or false if there is none.
PCOPS_API bool pcops_interrupted(void);

#endif
