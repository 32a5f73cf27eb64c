/* StagingBuffers and gateways between two nodes, for any CALLS calls: HeaderRelay, Tasks and
 * end_transfer, over a transport that delivers in any order and reads a buffer as late as it may.
 *
 * The last rank has a node to itself. It is the others' gateway, and rank 0 is its own. So each rank
 * has one outward link, which bears its number. A buffer holds the round that filled it.
 *
 * -DOMIT=name takes out one of the safeguards in the first list. The check must then fail. */

mtype = {
  NOTHING,
  /* safeguards: */
  wait_before_handshake_packet, wait_for_handshake_packet, one_handshake_packet_a_call, wait_for_headers, second_header,
  wait_before_packet, wait_for_packet, wait_for_answer, wait_for_send_state, wait_for_neighbours,
  inline_only_if_free, keeping_inline_packet, returning_unread_packet, skipping_unread_round,
  wait_before_sums, sums_from_both, keeping_sums
  /* end of safeguards */
};
mtype:step = { halt /* a plan, or any status but go */, dispatch, combine };

#ifndef OMIT
#define OMIT NOTHING
#endif
#define has(safeguard) (OMIT != safeguard)

#ifdef ONE_LINK /* Only rank 0 has tokens, in more rounds than there are staging buffers. */
#define RANKS 2
#define BLOCKS 2
#define STAGING_BUFFERS 2
#define CALLS 2
#define most_rounds(r) (r == 0 -> 3 : 0)
#elif defined(BOTH_WAYS) /* Rank 0 and the last are each other's gateway, and both have tokens. */
#define RANKS 3
#define BLOCKS 1
#define STAGING_BUFFERS 1
#define CALLS 2
#define most_rounds(r) (r != 1)
#else /* Rank 1 is nobody's gateway, and rank 0 has no tokens. */
#define RANKS 3
#define BLOCKS 1
#define STAGING_BUFFERS 1
#define CALLS 3
#define most_rounds(r) (r != 0)
#endif

#define LAST (RANKS - 1)
#define node_of(r) (r == LAST)
#define gateway_of(r) (r == LAST -> 0 : LAST)
#define all(condition) (condition(0) && condition(1) && condition(LAST))

#define SOURCE 0
#define GATEWAY 1
#define ROUNDS 16 /* an handshake_packet has this times the rounds that follow it */
#define EMPTY 16
#define INLINE 32 /* a handshake packet with its rank's one round behind it */
#define WITH_SUMS 48 /* the same, with the sums of the gateway's tokens too */
#define HANDSHAKE_PACKET 64
#define PACKET 128
#define ANSWER 192

typedef End { byte buffer; byte landings; bool is_posted };
typedef Rank {
  End ends[2 * STAGING_BUFFERS]; /* of its outward link */
  byte headers[4];        /* the epochs of its own, by node and copy */
  byte sent, answered, first_round, end_round;
  byte served, served_end; /* these two lie at its gateway */
  bool sends_inline, sends_sums, has_sums; /* in this call */
  byte cargo; /* as its gateway has found it: 0, INLINE or WITH_SUMS */
  byte send_state[STAGING_BUFFERS], finished[STAGING_BUFFERS];
  byte epoch, done, busy_blocks, started;
  bool is_open; /* neighbours may touch its rows and scratch */
  byte touches
};

Rank ranks[RANKS];
mtype:step steps[2]; /* by epoch; the first rank to come chooses */
byte all_rounds[2];
byte chosen;

#define own ranks[me]
#define end(link, round, side) ranks[link].ends[round % STAGING_BUFFERS * 2 + side]
#define has_landed(link, round, side) (end(link, round, side).landings >= round / STAGING_BUFFERS + 1)
#define is_free_for(round) (end(me, round, SOURCE).landings >= round / STAGING_BUFFERS)
#define header_of(r) ranks[r].headers[2 * node_of(me) + (has(second_header) -> own.epoch % 2 : 0)]
#define has_arrived(r) (header_of(r) == own.epoch)
#define is_source(r) (gateway_of(r) == me)
#define is_near(r) (node_of(r) == node_of(me))
#define is_ready(r) (!is_near(r) || has_arrived(r))
#define own_inline (own.sends_sums -> WITH_SUMS : INLINE)
#define is_done(r) (!is_near(r) || ranks[r].done >= own.epoch)
#define is_served(r) (!is_source(r) || ranks[r].served >= ranks[r].served_end)
#define is(kind) (steps[own.epoch % 2] == kind)

/* What `Channel` would reject: a staging_buffer that is away, or on another trip. */
inline post(link, round, side, content) {
  assert(!end(link, round, side).is_posted);
  assert(end(link, round, side).landings == round / STAGING_BUFFERS + side);
  end(link, round, side).buffer = content + round;
  end(link, round, side).is_posted = true
}

/* Stores or loads a round's rows on all ranks of this node. */
inline check_node() {
  for (index : 0 .. LAST) {
    assert(!is_near(index) || (ranks[index].is_open && ranks[index].epoch == own.epoch))
  };
  index = 0
}

/* The same, for rows that are sure to be used. */
inline touch_node() {
  check_node();
  for (index : 0 .. LAST) { ranks[index].touches = ranks[index].touches + is_near(index) };
  index = 0
}

/* An inline packet that the whole grid reads, and no task answers. */
#define is_held(r) (is_source(r) && ranks[r].cargo && (is(dispatch) || (own.has_sums && r == gateway_of(me))))
#define may_relay(r) (is_source(r) && (!has_arrived(r) || !has(one_handshake_packet_a_call)) && \
                      (has_landed(r, ranks[r].served, GATEWAY) || !has(wait_for_handshake_packet)))
inline relay(r) {
  round = ranks[r].served;
  index = end(r, round, GATEWAY).buffer;
  assert(index >= INLINE && index < PACKET && index % ROUNDS == round);
  ranks[r].cargo = (index < HANDSHAKE_PACKET -> index - round : 0);
  if :: ranks[r].cargo == WITH_SUMS && r == gateway_of(me) && own.sends_inline &&
            (own.sends_sums || !has(sums_from_both)) -> own.has_sums = true
     :: else fi;
  ranks[r].served = round + (!ranks[r].cargo || is_held(r));
  ranks[r].served_end = round + 1 + (ranks[r].cargo -> 0 : (index - HANDSHAKE_PACKET) / ROUNDS);
  header_of(r) = own.epoch;
  if :: !ranks[r].cargo || !has(keeping_inline_packet) ||
            (own.has_sums && r == gateway_of(me) && !has(keeping_sums)) -> post(r, round, GATEWAY, ANSWER)
     :: else fi;
  round = 0; index = 0
}

inline swap_headers() {
  atomic {
    own.epoch < CALLS;
    own.epoch++;
    if :: chosen < own.epoch ->
          chosen++;
          all_rounds[chosen % 2] = 0;
          if :: steps[chosen % 2] = halt :: steps[chosen % 2] = dispatch
             :: steps[chosen % 2] = combine fi
       :: else fi;
    own.is_open = true;
    own.sends_sums = false;
    own.has_sums = false;
    if :: most_rounds(me) > 0 && (is_free_for(own.sent) || !has(inline_only_if_free)) ->
          own.sends_inline = true;
          own.send_state[own.sent % STAGING_BUFFERS] = own.sent;
          end(me, own.sent, SOURCE).buffer = INLINE + own.sent
       :: own.sends_inline = false
    fi;
    header_of(me) = own.epoch
  };
  /* It may run out of patience, or know nothing of the route. It cannot tell a halt yet. */
  if
  :: atomic {
       own.sends_inline && !is(dispatch) && is_source(gateway_of(me)) &&
           (all(is_ready) || !has(wait_before_sums)) ->
       own.sends_sums = true
     };
     d_step { check_node() }
  :: skip
  fi;
  atomic {
    is_free_for(own.sent) || !has(wait_before_handshake_packet);
    if :: own.sends_inline ->
          assert(end(me, own.sent, SOURCE).buffer == INLINE + own.sent);
          index = 1;
          post(me, own.sent, SOURCE, own_inline)
       :: else ->
          select(index : 0 .. most_rounds(me));
          post(me, own.sent, SOURCE, HANDSHAKE_PACKET + index * ROUNDS)
    fi;
    own.first_round = own.sent + !own.sends_inline;
    own.answered = own.first_round;
    own.end_round = own.first_round + index;
    own.sent++;
    all_rounds[own.epoch % 2] = all_rounds[own.epoch % 2] + index;
    index = 0
  };
  do
  :: d_step { !all(has_arrived) && may_relay(0) -> relay(0) }
  :: d_step { !all(has_arrived) && may_relay(1) -> relay(1) }
  :: d_step { !all(has_arrived) && may_relay(LAST) -> relay(LAST) }
  :: atomic { all(has_arrived) || !has(wait_for_headers) -> assert(all(has_arrived)); break }
  od
}

/* Once they have been read, or after a handshake that lets no rows move. */
inline return_inline() {
  for (index : 0 .. LAST) {
    if :: is_held(index) || (is(halt) && is_source(index) && ranks[index].cargo) ->
          if :: !is(halt) || has(returning_unread_packet) ->
                post(index, (ranks[index].served_end - 1), GATEWAY, EMPTY)
             :: else fi;
          if :: has(skipping_unread_round) -> ranks[index].served = ranks[index].served_end
             :: else fi
       :: else fi
  };
  index = 0
}

/* The grid's work before its tasks. It waits for nothing. */
inline read_inline() {
  for (round : 0 .. LAST) {
    if :: is_held(round) ->
          assert(end(round, (ranks[round].served - 1), GATEWAY).buffer ==
                 ranks[round].cargo + ranks[round].served - 1);
          touch_node() /* in a combine, it stands for the sums that this rank has sent */
       :: else fi
  };
  if :: own.sends_inline && (is(dispatch) || own.has_sums) -> touch_node(); own.answered++
     :: else fi;
  round = 0
}

#define has_free_send_state(round) \
  (round < own.first_round + STAGING_BUFFERS || own.finished[round % STAGING_BUFFERS] + STAGING_BUFFERS > round)
#define may_serve(r) (!is_served(r) && \
                      (has_landed(r, ranks[r].served, GATEWAY) || !has(wait_for_packet)))
inline serve(r) {
  d_step { may_serve(r) -> round = ranks[r].served; ranks[r].served++ };
  d_step {
    assert(end(r, round, GATEWAY).buffer == (ranks[r].cargo -> ranks[r].cargo : PACKET) + round);
    touch_node();
    post(r, round, GATEWAY, ANSWER);
    round = 0
  }
}

/* A claim's conditions stay true until it is made, so they are one step with it. */
inline do_tasks() {
  do
  :: d_step {
       is(combine) && own.answered < own.sent &&
           (has_landed(me, own.answered, SOURCE) || !has(wait_for_answer)) ->
       round = own.answered; own.answered++
     };
     d_step {
       assert(end(me, round, SOURCE).buffer == ANSWER + round);
       assert(own.send_state[round % STAGING_BUFFERS] == round);
       touch_node();
       own.finished[round % STAGING_BUFFERS] = round + 1;
       round = 0
     }
  :: d_step {
       own.sent < own.end_round && (is_free_for(own.sent) || !has(wait_before_packet)) &&
           (is(dispatch) || has_free_send_state(own.sent) || !has(wait_for_send_state)) ->
       round = own.sent; own.sent++
     };
     d_step {
       if :: is(dispatch) -> touch_node() :: else fi;
       own.send_state[round % STAGING_BUFFERS] = round;
       post(me, round, SOURCE, PACKET);
       round = 0
     }
  :: serve(0)
  :: serve(LAST)
#if RANKS == 3
  :: serve(1)
#endif
  :: atomic {
       all(is_served) && own.sent == own.end_round &&
           (is(dispatch) || own.answered == own.end_round) ->
       own.busy_blocks--; break
     }
  od
}

active [RANKS] proctype first_block() {
  byte me = _pid, round, index;
  do
  :: own.epoch == CALLS -> break
  :: swap_headers();
     if
     :: d_step { is(halt) -> return_inline(); own.is_open = false }
     :: d_step { !is(halt) -> read_inline(); own.busy_blocks = BLOCKS; own.started = BLOCKS - 1 };
        do_tasks();
        atomic { own.busy_blocks == 0 -> own.done = own.epoch };
        atomic {
          all(is_done) || !has(wait_for_neighbours);
          return_inline();
          assert(own.touches == all_rounds[own.epoch % 2]);
          own.is_open = false; own.touches = 0;
          for (index : 0 .. STAGING_BUFFERS - 1) { own.send_state[index] = 0; own.finished[index] = 0 };
          index = 0
        }
     fi
  od
}

#if BLOCKS == 2
active [RANKS] proctype second_block() {
  byte me = _pid - RANKS, round, index;
end_idle:
  do :: d_step { own.started -> own.started = 0 }; do_tasks(); skip od
}
#endif

inline carry(link, from) {
  d_step {
    ranks[link].ends[from].is_posted ->
    ranks[link].ends[from].is_posted = false;
    ranks[link].ends[from ^ 1].buffer = ranks[link].ends[from].buffer;
    ranks[link].ends[from ^ 1].landings++;
    ranks[link].ends[from].buffer = 0
  }
}

active proctype transport() {
end_quiet:
  do
  :: carry(0, 0) :: carry(0, 1) :: carry(1, 0) :: carry(1, 1)
#if STAGING_BUFFERS == 2
  :: carry(0, 2) :: carry(0, 3) :: carry(1, 2) :: carry(1, 3)
#endif
#if RANKS == 3
  :: carry(2, 0) :: carry(2, 1)
#endif
  od
}
