/* The replicas' memory, which all layers share, over passes that make gradients.
 * In each pass a rank's one replica is unused, or of rank 0 or 1. Rank 0 may refuse any pass.
 *
 * -DOMIT=name takes out one of the safeguards in the list. The check must then fail. */

mtype = {
  NOTHING,
  /* safeguards: */
  wait_in_dispatch, wait_for_weights, weights_before_flag, wait_in_combine, wait_ends_at_refusal
  /* end of safeguards */
};

#ifndef OMIT
#define OMIT NOTHING
#endif
#define has(safeguard) (OMIT != safeguard)

#define RANKS 3
#define PASSES 2
#define NONE 9
#define all_at(epoch) (header[0] >= epoch && header[1] >= epoch && header[2] >= epoch)
#define owner(rank) owners[pass * RANKS + rank]
#define holds_mine(rank) (owner(rank) == me)
#define DISPATCH (2 * pass + 1)
#define COMBINE (2 * pass + 2)

byte owners[PASSES * RANKS];
byte header[RANKS];
byte sent[RANKS * RANKS]; /* by reader, then writer */
byte weights[RANKS], gradients[RANKS]; /* the epoch that wrote them */
bool refused[PASSES];

inline raise_flags() {
  for (peer : 0 .. RANKS - 1) {
    if :: holds_mine(peer) -> sent[peer * RANKS + me] = DISPATCH :: else fi
  }
}

proctype rank(byte me) {
  byte pass, peer;
  for (pass : 0 .. PASSES - 1) {
    header[me] = DISPATCH;
    !has(wait_in_dispatch) || all_at(DISPATCH);
    if
    :: me == 0 -> refused[pass] = true
    :: true ->
       if :: has(weights_before_flag) :: else -> raise_flags() fi;
       for (peer : 0 .. RANKS - 1) {
         if :: holds_mine(peer) -> weights[peer] = DISPATCH :: else fi
       }
       raise_flags();
       if
       :: owner(me) == NONE
       :: else ->
          !has(wait_for_weights) || sent[me * RANKS + owner(me)] == DISPATCH ||
            has(wait_ends_at_refusal) && header[owner(me)] == COMBINE;
          assert(refused[pass] || weights[me] == DISPATCH);
          gradients[me] = DISPATCH
       fi
    fi;
    header[me] = COMBINE;
    !has(wait_in_combine) || all_at(COMBINE);
    for (peer : 0 .. RANKS - 1) {
      assert(refused[pass] || !holds_mine(peer) || gradients[peer] == DISPATCH)
    }
  }
}

init {
  byte at;
  atomic {
    for (at : 0 .. PASSES * RANKS - 1) {
      if
      :: owners[at] = NONE
      :: at % RANKS != 0 -> owners[at] = 0
      :: at % RANKS != 1 -> owners[at] = 1
      fi
    }
    for (at : 0 .. RANKS - 1) { run rank(at) }
  }
}
