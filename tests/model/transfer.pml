/* The ready counters of one GEMM that moves rows, in either direction. Its blocks start in any
 * order, and other kernels may leave room for only one or two of them at a time.
 *
 * A row is a batch, a tile and a counter at once. A tile needs all rows up to its own, and so does
 * a sum.
 *
 * -DOMIT=name takes out one of the safeguards in the list. The check must then fail. */

mtype = {
  NOTHING,
  /* safeguards: */
  wait_for_rows, wait_for_tiles, signal_after_stores, roles_by_start, helping_at_the_end,
  pausing_without_a_tile
  /* end of safeguards */
};

#ifndef OMIT
#define OMIT NOTHING
#endif
#define has(safeguard) (OMIT != safeguard)

#define BLOCKS 3
#define ROWS 3
#define ALL 7
#define up_to(row) ((2 << row) - 1)
#define holds(set, row) ((set & up_to(row)) == up_to(row))

bool brings; /* or else the GEMM's result is sent */
byte movers, room;
byte started, ended, batches, tiles;
byte stored, ready, used; /* a bit for each row */

inline draw(counter) { atomic { row = counter; counter++ } }

inline produce() {
  if :: has(signal_after_stores) :: else -> ready = ready | 1 << row fi;
  stored = stored | 1 << row;
  ready = ready | 1 << row
}

inline consume(safeguard) {
  !has(safeguard) || holds(ready, row);
  d_step { assert(holds(stored, row)); used = used | 1 << row }
}

inline move_rows() {
  do
  :: draw(batches);
     if
     :: row >= ROWS -> break
     :: row < ROWS && brings -> produce()
     :: row < ROWS && !brings -> consume(wait_for_tiles)
     fi
  od
}

/* A sender that has seen a batch ready may draw a later one, and wait for that. */
inline pause() {
  do
  :: is_mover && !brings && batches < ROWS && holds(ready, batches) ->
     draw(batches);
     if :: row < ROWS -> consume(wait_for_tiles) :: else fi
  :: break
  od
}

proctype block(byte number) {
  byte row, held;
  bool is_mover;
  d_step {
    started - ended < room;
    if :: has(roles_by_start) -> number = started :: else fi;
    started++;
    is_mover = (brings -> number : BLOCKS - 1 - number) < movers
  };
  if :: is_mover && brings -> move_rows() :: else fi;
  do
  :: if :: has(pausing_without_a_tile) -> pause() :: else fi;
     draw(tiles);
     if
     :: row >= ROWS -> break
     :: row < ROWS && brings -> consume(wait_for_rows)
     :: row < ROWS && !brings ->
        if :: has(pausing_without_a_tile) :: else -> held = row; pause(); row = held fi;
        produce()
     fi
  od;
  if :: !brings && has(helping_at_the_end) -> move_rows() :: else fi;
  atomic { ended++; assert(ended < BLOCKS || used == ALL) }
}

init {
  atomic {
    if :: brings = true :: brings = false fi;
    if :: movers = 1 :: movers = 2 :: !brings -> movers = 0 fi;
    if :: room = 1 :: room = 2 :: room = BLOCKS fi;
    run block(0); run block(1); run block(2)
  }
}
