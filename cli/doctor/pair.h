/* The doctor's test of two cards, or of one. Each of two processes is a rank, as in a real job. */
#ifndef CLI_DOCTOR_PAIR_H
#define CLI_DOCTOR_PAIR_H

/* Returns a test_status. Rank 0 prints the line, unless only the other knows of a failure. */
int pair_test(int first_card, int second_card);

#endif
