/* How far a card's timer may drift. */
#ifndef GPU_TIMER_H
#define GPU_TIMER_H

/* Assumed until the drift is measured. It is also the fastest that NTP slews a clock. */
#define TIMER_MOST_DRIFT_PPM 500

#endif
