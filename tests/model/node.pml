/* The flags and buffers of one node, for three ranks and any endless sequence of calls.
 *
 * A step is one epoch: a handshake and what follows it. Any step may follow any other but
 * an overlapped one, and any rank may object to it. That covers every call and refusal, and every
 * relaunch but that of a `sum`.
 *
 * Data is the epoch that wrote it, and every read asserts that it finds its own. Epochs count
 * modulo 4. Once all ranks have left one, its data becomes OLD, as a lower number would be.
 * Stores with no wait between them are one statement here, and so are loads.
 *
 * With -DGIVING_UP, rank 0 may give up any wait, and its program then writes over its rows. No
 * other rank may finish a step with what it has read of those.
 *
 * -DOMIT=name takes out one of the safeguards in the first list. The check must then fail. */

mtype = {
  NOTHING,
  /* safeguards: */
  wait_in_plan, wait_in_send, wait_in_post, wait_in_repost, wait_in_fetch, wait_in_stage,
  wait_in_land, wait_after_send, wait_after_fetch, wait_after_stage, wait_after_land,
  done_from_ranks_without_y, wait_of_ranks_without_y, taking_done_back,
  wait_in_overlap, wait_in_sum, landing_in_next_copy, second_header, second_counts, second_scratch
  /* end of safeguards */
};
mtype:step = {
  plan,   /* PlanKernel */
  send,   /* DispatchKernel: a planned dispatch or redispatch */
  post,   /* PostKernel and CollectKernel: a static dispatch */
  repost, /* RepostKernel and CollectKernel: a static redispatch */
  fetch,  /* the same with weights, in a call that is not static */
  stage,  /* StageKernel and CombineKernel */
  land,   /* the same in a static call */
  overlap, /* an overlapped dispatch or redispatch of either kind, and then its transfers */
  sum      /* the combine that must follow it */
};

#ifndef OMIT
#define OMIT NOTHING
#endif
#define has(safeguard) (OMIT != safeguard)

#define RANKS 3
#define EVERYONE 7
#define OLD 4
#define GROWN 2 /* the scratch that has one copy; 0 and 1 are the reserved one's */
#define LANDING 3 /* the part of it that takes the sums of an overlapped call */
#define all(condition) (condition(0) && condition(1) && condition(2))
#define any(condition) (condition(0) || condition(1) || condition(2))
#define each(action) action(0); action(1); action(2)

typedef Header { byte epoch = OLD; bool objects; bool grown; bool shows_y };
/* Calls lay a scratch out differently, so a write destroys whatever another epoch has left. */
typedef Buffer { byte epoch = OLD; byte writers };
typedef Rank {
  Header header[2]; /* these three lie on every peer */
  byte counts[2] = OLD;
  byte done = OLD;
  Buffer scratch[4];
  Buffer rows /* a result, or y */
};

Rank ranks[RANKS];
mtype:step steps[4]; /* by epoch; the first rank to come chooses */
byte finished[4];

#define me _pid
#define copy(safeguard) (now % 2 * has(safeguard))
#define header_of(r) ranks[r].header[copy(second_header)]
#define counts_of(r) ranks[r].counts[copy(second_counts)]
#define reserved_of(r) ranks[r].scratch[copy(second_scratch)]
#define scratch_of(r) ranks[r].scratch[(grown >> r & 1 -> GROWN : copy(second_scratch))]
#define landing(r) (grown >> r & 1 -> LANDING : (now + has(landing_in_next_copy)) % 2)
#define is(kind) (steps[now] == kind)
#define is_static (is(post) || is(repost) || is(land) || is(sum))

#define has_arrived(r) (header_of(r).epoch == now)
#define has_objected(r) header_of(r).objects
#define has_counted(r) (counts_of(r) == now)
#define is_done(r) (ranks[r].done == now)
#define holds(buffer, wanted) (buffer.epoch == now && (buffer.writers & (wanted)) == (wanted))
#define has_staged(r) holds(scratch_of(r), 1 << r)
#define has_y(r) (!(shows_y >> r & 1) || holds(ranks[r].rows, 1 << r))

inline write_for(buffer, when) {
  buffer.writers = (buffer.epoch == when -> buffer.writers : 0) | 1 << me;
  buffer.epoch = when
}
inline write(buffer) { write_for(buffer, now) }
inline write_sum(r) { write_for(ranks[r].scratch[landing(r)], (now + 1) % 4) }
inline write_reserved(r) { write(reserved_of(r)) }
inline write_result(r) { write(scratch_of(r)); write(ranks[r].rows) }
inline wipe(buffer) { buffer.epoch = OLD; buffer.writers = 0 }
inline choose(choice, is_free) { if :: choice = false :: is_free -> choice = true fi }

inline note_header(r) {
  grown = grown | header_of(r).grown << r;
  shows_y = shows_y | header_of(r).shows_y << r
}

inline age(r) {
  if :: has_arrived(r) ->
        header_of(r).epoch = OLD;
        header_of(r).objects = false; header_of(r).grown = false; header_of(r).shows_y = false
     :: else fi;
  if :: has_counted(r) -> counts_of(r) = OLD :: else fi;
  if :: is_done(r) -> ranks[r].done = OLD :: else fi;
  if :: reserved_of(r).epoch == now -> wipe(reserved_of(r)) :: else fi;
  if :: ranks[r].scratch[GROWN].epoch == now -> wipe(ranks[r].scratch[GROWN]) :: else fi;
  if :: ranks[r].scratch[LANDING].epoch == now -> wipe(ranks[r].scratch[LANDING]) :: else fi;
  if :: ranks[r].rows.epoch == now -> wipe(ranks[r].rows) :: else fi
}

/* All that a rank writes before it has heard from anyone. */
inline prepare() {
  if :: steps[now] != 0
     :: steps[now] == 0 && has_overlapped -> steps[now] = sum
     :: else -> if :: steps[now] = plan :: steps[now] = send :: steps[now] = post
                   :: steps[now] = repost :: steps[now] = fetch :: steps[now] = stage
                   :: steps[now] = land :: steps[now] = overlap fi
  fi;
  header_of(me).epoch = now;
  choose(header_of(me).objects, true);
  choose(header_of(me).grown, !header_of(me).objects && !is_static && !is(plan));
  choose(header_of(me).shows_y, !header_of(me).objects && (is(stage) || is(land)));
  note_header(me);
  if :: is(plan) || is(post) -> counts_of(me) = now :: else fi;
  if :: header_of(me).shows_y -> write(ranks[me].rows) :: else fi;
  if :: header_of(me).objects
     :: else -> if :: is(post) || is(land) -> each(write_reserved) /* token numbers, or sums */
                   :: is(repost) || is(fetch) || is(stage) || is(overlap) -> write(scratch_of(me))
                   :: else fi
  fi
}

#define waits_for_headers \
  (is(plan) && has(wait_in_plan) || is(send) && has(wait_in_send) || \
   is(post) && has(wait_in_post) || is(repost) && has(wait_in_repost) || \
   is(fetch) && has(wait_in_fetch) || is(stage) && has(wait_in_stage) || \
   is(land) && has(wait_in_land) || is(overlap) && has(wait_in_overlap) || \
   is(sum) && has(wait_in_sum))

#ifdef GIVING_UP
#define or_give_up \
  :: atomic { \
       me == 0 -> \
       if :: has(taking_done_back) -> ranks[me].done = OLD :: else fi; \
       wipe(ranks[me].rows); \
       goto end_failed \
     } \
  :: timeout -> goto end_failed
#else
#define or_give_up
#endif

#define transfer(moves, waits) \
  d_step { moves; ranks[me].done = now }; \
  if :: !(waits) || all(is_done) or_give_up fi

active [RANKS] proctype rank() {
  byte now; /* its epoch */
  bool goes;
  bool has_overlapped;
  byte landed; /* which of its scratches has the sums */
  bool is_spoiled; /* it has read a y that was not there */
  byte grown, shows_y; /* a bit for each rank, as `State::peers` keeps them */
  do
  :: atomic { prepare() };
     if
     :: d_step {
          !waits_for_headers || all(has_arrived);
          assert(all(has_arrived));
          assert(!(is(plan) || is(post)) || all(has_counted));
          goes = !any(has_objected);
          each(note_header)
        }
     or_give_up
     fi;
     if
     :: goes && is(send) ->
        transfer(each(write_result), has(wait_after_send));
        assert(holds(scratch_of(me), EVERYONE) && holds(ranks[me].rows, EVERYONE))
     :: d_step {
          goes && is(post) ->
          assert(all(has_counted) && all(has_staged) && holds(scratch_of(me), EVERYONE))
        }
     :: d_step { goes && is(repost) -> assert(all(has_staged)) }
     :: goes && is(fetch) ->
        transfer(assert(all(has_staged)), has(wait_after_fetch))
     :: goes && is(stage) ->
        transfer(assert(all(has_staged)); is_spoiled = !all(has_y), has(wait_after_stage))
     :: goes && is(land) ->
        d_step {
          assert(all(has_staged) && holds(scratch_of(me), EVERYONE));
          is_spoiled = !all(has_y)
        };
        if :: shows_y >> me & 1 || shows_y != 0 && has(done_from_ranks_without_y) ->
              transfer(skip, has(wait_after_land) &&
                             (shows_y >> me & 1 || has(wait_of_ranks_without_y)))
           :: else
        fi
     :: goes && is(overlap) ->
        d_step { assert(all(has_staged)); each(write_sum); landed = landing(me) }
     :: d_step { goes && is(sum) -> assert(holds(ranks[me].scratch[landed], EVERYONE)) }
     :: !goes || is(plan)
     fi;
     d_step {
       assert(!is_spoiled);
       /* The program may now reuse its rows, and replace a scratch that has grown. */
       wipe(ranks[me].rows);
       has_overlapped = goes && is(overlap);
       if :: has_overlapped
          :: else -> wipe(ranks[me].scratch[GROWN]); wipe(ranks[me].scratch[LANDING]); landed = 0
       fi;
       finished[now]++;
       if :: finished[now] == RANKS -> each(age); finished[now] = 0; steps[now] = 0 :: else fi;
       now = (now + 1) % 4;
       goes = false; grown = 0; shows_y = 0
     }
  od;
end_failed:
  false
}
