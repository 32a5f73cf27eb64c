/* Two ranks of one node mask a third, during any three calls.
 *
 * The third may die between any two of its stores, or stop there and go on at any later time. The
 * hosts may mask it at any time, even when it is well. The two must find it in the same calls, read
 * only what belongs to a call, and finish.
 *
 * In a static call a rank writes to its peers before its header. In an eager call it writes after
 * the handshake, into the scratch that each header names, and done flags follow. Data is the epoch
 * that wrote it. The hosts' agreement on who is out is taken as given.
 *
 * -DOMIT=name takes out one of the safeguards in the first list. The check must then fail. */

mtype = {
  NOTHING,
  /* safeguards: */
  waiting_while_suspected, header_before_mask, suspicion_before_look, latest_header,
  supplying_headers, all_bodies_first, own_places, new_scratch, done_wait_ends
  /* end of safeguards */
};

#ifndef OMIT
#define OMIT NOTHING
#endif
#define has(safeguard) (OMIT != safeguard)

#define CALLS 3
#define VICTIM 2
#define SUSPECTED 99
#define STATIC 1
#define EAGER 2

/* What the victim, and the other survivor, write in a survivor's memory. */
typedef Inbox { byte header[2]; byte body[2]; byte done };
typedef Survivor {
  Inbox from_victim, from_other;
  byte mask;        /* 0, SUSPECTED, or the first epoch without the victim */
  byte reserved[4]; /* two copies of two places */
  byte scratch[4];  /* the old one and the new one, of two places each */
  bit named[2]     /* which of those its header names */
};

Survivor ranks[2];
Inbox at_victim[2];
byte kinds[CALLS + 1], views[CALLS + 1], held[2], looked;

#define parity (now % 2)
#define is_masked(r) (ranks[r].mask != 0 && ranks[r].mask != SUSPECTED)
/* A writer's place changes from call to call, unless it has one of its own. */
#define reserved_place(is_victim) (2 * parity + (is_victim + !has(own_places) * (now / 2)) % 2)
#define place_in(scratch, is_victim) (2 * scratch + (is_victim + now) % 2)
#define scratch_place(r, is_victim) place_in(ranks[r].named[parity], is_victim)

inline choose_kind() {
  atomic { if :: kinds[now] == 0 -> if :: kinds[now] = STATIC :: kinds[now] = EAGER fi :: else fi }
}

active [2] proctype survivor() {
  byte now = 1, mask;
  bool has_header, takes_part;
#define me _pid
#define other (1 - _pid)
  do
  :: now > CALLS -> break
  :: else ->
     choose_kind();
     d_step {
       ranks[me].named[parity] = is_masked(me) && has(new_scratch);
       if :: kinds[now] == STATIC -> ranks[other].reserved[reserved_place(0)] = now :: else fi;
       ranks[other].from_other.header[parity] = now
     };
     if :: ranks[me].mask == 0 ->
           d_step { at_victim[me].body[parity] = ranks[me].named[parity];
                    at_victim[me].header[parity] = now }
        :: else
     fi;
     ranks[me].from_other.header[parity] == now;
     do
     :: /* A poll in vain would change nothing. */
        (ranks[me].from_victim.header[parity] == now || is_masked(me) && ranks[me].mask <= now ||
         !has(header_before_mask) && ranks[me].mask == 0) &&
        (ranks[me].mask != SUSPECTED || !has(waiting_while_suspected)) ->
        if :: has(header_before_mask) ->
              has_header = ranks[me].from_victim.header[parity] == now; mask = ranks[me].mask
           :: else ->
              mask = ranks[me].mask; has_header = ranks[me].from_victim.header[parity] == now
        fi;
        if :: (mask != SUSPECTED || !has(waiting_while_suspected)) &&
              (has_header || mask != 0 && mask <= now) -> break
           :: else
        fi
     od;
     atomic {
       takes_part = !(is_masked(me) && ranks[me].mask <= now);
       assert(views[now] == 0 || views[now] == 1 + takes_part);
       views[now] = 1 + takes_part;
       assert(!takes_part || ranks[me].from_victim.body[parity] == now);
       mask = 0; has_header = false
     };
     if
     :: kinds[now] == STATIC ->
        assert(ranks[me].reserved[reserved_place(0)] == now &&
               (!takes_part || ranks[me].reserved[reserved_place(1)] == now))
     :: else ->
        d_step {
          ranks[other].scratch[scratch_place(other, 0)] = now;
          ranks[other].from_other.done = now;
          if :: ranks[me].mask == 0 -> at_victim[me].done = now :: else fi
        };
        ranks[me].from_other.done >= now &&
            (ranks[me].from_victim.done >= now || is_masked(me) && has(done_wait_ends));
        assert(ranks[me].scratch[scratch_place(me, 0)] == now &&
               (is_masked(me) || ranks[me].scratch[scratch_place(me, 1)] == now))
     fi;
     now++
  od
}

inline write_body(r) {
  if :: kinds[now] == STATIC -> ranks[r].reserved[reserved_place(1)] = now :: else fi;
  ranks[r].from_victim.body[parity] = now
}
#define or_die if :: skip :: goto dead fi

active proctype victim() {
  byte now = 1;
  do
  :: now > CALLS -> break
  :: else ->
     choose_kind();
     write_body(0);
     if :: has(all_bodies_first) -> write_body(1) :: else fi;
     or_die;
     ranks[0].from_victim.header[parity] = now;
     or_die;
     if :: !has(all_bodies_first) -> write_body(1) :: else fi;
     ranks[1].from_victim.header[parity] = now;
     or_die;
end_in_handshake:
     at_victim[0].header[parity] == now && at_victim[1].header[parity] == now;
     if
     :: kinds[now] == EAGER ->
        ranks[0].scratch[place_in(at_victim[0].body[parity], 1)] = now;
        ranks[1].scratch[place_in(at_victim[1].body[parity], 1)] = now;
        ranks[0].from_victim.done = now;
        or_die;
        ranks[1].from_victim.done = now;
end_in_done:
        at_victim[0].done >= now && at_victim[1].done >= now
     :: else
     fi;
     now++
  od;
dead:
  skip
}

#define larger(a, b) (a > b -> a : b)
#define look held[own] = larger(ranks[own].from_victim.header[0], ranks[own].from_victim.header[1])

active [2] proctype host() {
  byte own = _pid - 3, last;
  if :: has(suspicion_before_look) -> ranks[own].mask = SUSPECTED; look
     :: else -> look; ranks[own].mask = SUSPECTED
  fi;
  looked++;
  looked == 2;
  last = (has(latest_header) -> larger(held[0], held[1]) : held[own]);
  if :: has(supplying_headers) && ranks[own].from_victim.header[last % 2] < last ->
        ranks[own].from_victim.header[last % 2] = last
     :: else
  fi;
  ranks[own].mask = last + 1
}
