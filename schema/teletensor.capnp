@0xc5a1d0e7b3f29461;
# The contract between a teletensor client and server. These comments are its specification.
#
# A client opens two TLS 1.3 connections to the one host and port in its link, each carrying
# two-party Cap'n Proto RPC:
#
# 1. With no server name, it reaches the supervisor, whose key must match the link's pin. The
#    bootstrap capability is a `Gate`, which trades the link's token for a `Ticket`.
# 2. With the ticket's `serverName` as the TLS server name, it reaches the session's own worker,
#    whose key must match the ticket's pin. The bootstrap capability is an `Entrance`.
#
# A pin is the SHA-256 of a key's DER SubjectPublicKeyInfo. A client sends nothing before it has
# compared the pin. For a link that ends in `#ca` it gives `certifiedName` in step 1, and checks the
# certificate that it gets against its authorities and the link's host.
#
# A session outlives its connections. The client repeats step 2 and calls `resume`, or finds the
# supervisor's key there and asks it what has become of the session.
#
# From version 5 on a server may park a session: it writes it to disk, and ends its worker. The client
# has it woken when it next needs it. The new worker has the old one's key, and knows all that the old
# one had said, so the client then resumes as it would after a lost connection.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("teletensor::wire");

struct VersionRange {
  # The protocol versions that one side speaks, both ends included.
  oldest @0 :UInt16;
  newest @1 :UInt16;
}

const versions :VersionRange = (oldest = 1, newest = 6);
# Version 2 adds the instructions `trim` and `resetPeak`, the last two results of a `memory` wait, the
# `teletensor::rnn` ops, and the ATen ops that only CUDA has kernels for, on every device. A client
# sends none of those to a server of version 1.
#
# Version 3 adds the instructions `hold`, `recover` and `commit`, `Batch.paced`, the `ceilings`, and the
# fields of a `Receipt` from `cause` on.
#
# Version 4 adds the instructions `replay`, `program` and `drop`.
#
# Version 5 adds the store, with the instructions from `open` on, and parking and detaching.
#
# Version 6 adds the instructions `time` and `timings`, `Gate.overview`, the op `teletensor::figures`, and
# the ops of the libraries that a server has loaded.

const certifiedName :Text = "ca.teletensor.invalid";

interface Gate {
  # The shape of `open` never changes, so that any two releases can tell each other their versions.

  open @0 (versions :VersionRange, token :Data) -> (admission :Admission);
  # Starts a session. A connection may make one call, within 5 seconds of connecting.

  meet @1 (token :Data, group :Text, entry :RosterEntry, config :CollectiveConfig,
           timeoutMs :UInt64) -> (roster :Roster, failure :Failure);
  # Makes this server the rendezvous of a group. It returns once all of the group's peers have
  # called, with the same roster for each, or with a failure. A group's name belongs to the token's
  # user. Closing the connection withdraws the entry.
  #
  # An entry that doesn't fit with the earlier ones fails the meeting for all, and for 10 seconds
  # also for a later caller with an id that has not been told yet. One that has been told starts
  # afresh. A caller's timeout fails it for all who are waiting.

  endReason @2 (secret :Data) -> (reason :Text);
  # Why the session whose ticket had that secret has ended.

  sessions @3 (token :Data, end :Text) -> (sessions :List(SessionSummary), failure :Failure);
  # The sessions of the token's user. It first ends the one whose id starts with `end`, or with
  # "all" each of them.

  inquire @4 (secret :Data, wish :Wish) -> (fate :Fate);
  # In place of `endReason`, from version 5 on. The wish is for a session that is parked.

  overview @5 (token :Data)
      -> (devices :List(DeviceLoad), sessions :List(SessionSummary), quotaBytes :UInt64,
          failure :Failure);
  # How busy the devices are that the token's user may use, and that user's sessions. It says nothing
  # else of other users. The quota is for each device, and is 0 if there is none.

  enum Wish {
    none @0;
    wake @1;
    end @2;
  }
}

struct Fate {
  union {
    ended @0 :Text;
    # Why.
    parked @1 :Text;
    # If it was to be woken, this says why it can't be yet.
    awake @2 :Void;
    # It has a worker, which the client should dial.
  }
}

struct SessionSummary {
  id @0 :Text;
  address @1 :Text;
  seconds @2 :UInt64;
  memoryBytes @3 :UInt64;
  connected @4 :Bool;
  state @5 :Text;
  # One word, such as "parked". It and the next are for people to read.
  progress @6 :Text;
  # Of a session that has been detached, with its failure if it has one.
  ops @7 :UInt64;
  sentBytes @8 :UInt64;
  receivedBytes @9 :UInt64;
  # Those three are its worker's totals.
}

struct DeviceLoad {
  name @0 :Text;
  # Such as "cuda:0".
  model @1 :Text;

  utilization @2 :Int16 = -1;
  # The percentage of the last moment in which a kernel of any program ran, or -1 if that is unknown.
  # For a CPU device it is that of the machine's cores.

  usedBytes @3 :UInt64;
  totalBytes @4 :UInt64;
  # By every program, and of how many. Both are 0 if that is unknown.
  ownBytes @5 :UInt64;
  # By the sessions of the user who asks, with the freed memory that they keep.
}

struct Admission {
  versions @0 :VersionRange;
  # The server's range. The session speaks the newest version that is in both ranges.

  union {
    ticket @1 :Ticket;
    noCommonVersion @2 :Void;
    unknownToken @3 :Void;
    # The token was never issued, or was revoked.
    unavailable @4 :Text;
    # The token is good but no session can start now; says why.
    expired @5 :Void;
  }
}

struct Ticket {
  serverName @0 :Text;
  # Routes a connection to the session. It crosses in the clear, so it grants nothing.
  secret @1 :Data;
  pin @2 :Data;
  # Of a key that the worker made for itself and that dies with it.
  serverPin @3 :Data;
  # Of the supervisor's own key.
}

interface Entrance {
  attach @0 (secret :Data, listener :Listener, backend :Backend)
      -> (session :Session, devices :List(Device), refusal :Text, peerAddress :Text,
          peerName :Text, lingerSeconds :UInt32, host :Text, cacheIndex :Data,
          ceilings :List(UInt64), clientPort :UInt16, parkSeconds :UInt32);
  # Claims the session, within 30 seconds of the ticket's issue. It ends after `lingerSeconds`
  # without a byte from the client. If the server lacks the backend, only `refusal` is set, and says
  # why. `peerAddress` and `peerName` are for a `RosterEntry`. `host` is the machine's own name, and
  # `clientPort` is the port that this connection came from. By these two a client can tell a tunnel
  # from a server of its own. For the index, see `Batch.cached`. A session that is parked is kept for
  # `parkSeconds`, which is 0 if it never will be.
  #
  # A device's ceiling is the most bytes that the session's tensors could now take there, given the
  # user's quota and what others are using. Nothing is reserved by it.

  resume @1 (secret :Data, listener :Listener, acknowledged :UInt64)
      -> (session :Session, received :UInt64);
  # Moves the session to this connection, and closes the one before it. The client then submits
  # again from the batch after `acknowledged`. Up to `received` those need only their numbers: they
  # don't run again, and get the receipts that the server has kept. The server repeats each call of
  # the `Listener` that had not returned, except heartbeats, and notices from before it was parked.

  close @2 (secret :Data);
  # As `Session.close`, for a client whose own connection is full or broken.

  enum Backend {
    libtorch @0;
    # Runs `aten::` ops, `core::` ops, and those of the operator's op libraries.
    native @1;
    # Runs `core::` ops, which shared/ops/core specifies. The server picks its best for the devices.
  }
}

struct Device {
  # Batches name a device by its position in the list that `attach` returns.
  kind @0 :Text;
  # "cpu", or the name of the plugin that serves it, such as "cuda".
  index @1 :UInt32;
  # Among the server's devices of that kind.
}

interface Listener {
  # The client's end of a session.

  heartbeat @0 (cacheIndex :Data, ceilings :List(UInt64)) -> (acknowledged :UInt64);
  # Called every second, whatever the devices are doing. Each side measures silence as time without
  # any byte from the other, so neither a long op nor a slow transfer looks like a dead peer. The
  # index has what is new in the cache, the ceilings are as in `attach`, and the result is as in `Batch`.

  ended @1 (reason :Text);
  # The server is about to close the connection.

  settled @2 (report :UInt64, outcome :Outcome);
  # A `GroupRequest` has ended. It may come twice.

  notice @3 (text :Text);
  # For the user to read.

  fetch @4 (batch :UInt64) -> (data :Data);
  # The `data` of a batch whose `cached` chunk the server lacks after all. It may be padded.

  parked @5 (isStopping :Bool);
  # The server is about to close the connection, and has the session on its disk. If it is stopping,
  # nothing will answer until its operator starts it again.
}

const creditBytes :UInt32 = 33554432;
const batchOverheadBytes :UInt32 = 1024;
const chunkBytes :UInt32 = 1048576;
const maxCodeBytes :UInt32 = 4194304;
const maxReplyBytes :UInt32 = 131072;

interface Session {
  submit @0 (batch :Batch) -> (receipt :Receipt);
  # Runs the batch after all earlier ones, and returns when it has run. The return is the batch's
  # acknowledgement, and gives back its credit. Calls overlap: a client doesn't wait for one before
  # making the next.
  #
  # A batch costs `batchOverheadBytes`, plus the sizes of its `code`, `data` and `ask`, plus the
  # length of its `read`. A `store` wait costs its size and `maxReplyBytes`. A client submits only while
  # its unacknowledged batches cost less than `creditBytes`, so a server never has to leave its socket
  # unread.
  #
  # An op's failure never throws here: see `Receipt.failure`. A batch that is out of sequence, over
  # a limit or undecodable ends the session.

  close @1 ();
  # Ends the session at once, dropping the batches that have not run.

  detach @2 (replays :UInt64);
  # The client will not come back. The server runs the batches that it has, and then ends the session.
  # `replays` is the sum of `times` over all of the session's `replay` instructions, by which it tells
  # its progress.
}

struct Batch {
  number @0 :UInt64;
  # 1 for the first batch, then one more each time.

  acknowledged @9 :UInt64;
  # The last batch whose receipt the client has. The server keeps later ones' for a `resume`, and
  # they count against the credit until then.

  code @1 :Data;
  # Instructions, back to back; at most `maxCodeBytes`. They are not structs because the usual op
  # and the free of its result take about ten bytes, and a struct with one list takes 32.
  #
  # uint is LEB128, int is zigzag LEB128, f64 and u64 are 8 bytes little-endian, and bytes is a
  # uint length followed by that many bytes. An instruction starts with a uint:
  #
  #   0 allocate   id device size   Creates a storage of `size` uninitialised bytes.
  #   1 free       id
  #   2 write      id offset length Takes the next `length` bytes of `data`.
  #   3 revive     id               Clears poison, because what follows overwrites the whole storage.
  #   4 abandon    id               Poisons a storage whose upload will not be finished.
  #   5 define     bytes            Appends a signature to the table; the first is number 0.
  #   6 forget                      Empties the table of signatures.
  #   7 thread     uint             Says which of the client's threads the instructions and waits from
  #                                 here on come from; see `Receipt.failure`. It is 0 at first.
  #   8 start      report:uint bytes   Starts the `GroupRequest` in that flat Cap'n Proto message. It
  #                                 runs beside the stream. Unless `report` is 0, `Listener.settled`
  #                                 is called with it at the end.
  #   9 relative                    From here on some ids are differences; see below.
  #  10 trim                        Gives the freed memory that the session keeps for reuse back to its
  #                                 devices.
  #  11 resetPeak  device           Starts the peak of a `memory` wait afresh.
  #  12 hold                        From here on a wait that reports an incident does not end it.
  #  13 recover    uint             Ends the incident of that number, if it is still open.
  #  14 commit                      Waits for the thread's `inStream` reductions, so that the failure of one
  #                                 stops all of the updates that follow.
  #  15 replay     number:uint times:uint bytes   Runs a program that many times; see below.
  #   16+n run     operands         Runs signature n, which must declare its outputs.
  # 4112 program   number:uint last:uint bytes    The next piece of a program. It is defined once `last`
  #                                 is not 0.
  # 4113 drop      number:uint      Forgets a program.
  # 4114 open      file device name:bytes          Opens an entry of the store; see "The store".
  # 4115 create    file name:bytes header:uint body:uint resumes:uint    Begins a draft of one.
  # 4116 save      file id offset length           Appends bytes of a storage to a draft.
  # 4117 load      file position id offset length  Copies bytes of an open entry into a storage.
  # 4118 finish    file             Makes a draft the entry of its name.
  # 4119 time      tag:uint device  Times that device's work on the next instruction or, if this is the
  #                                 batch's last, on its wait. Up to 1,048,576 timings are kept.
  # 4120 timings   id device count:uint   Waits for the timed work, and creates a storage of count+1
  #                                 triples of u64. The first is the number of timings that follow, the
  #                                 time now, and 0. A timing is a tag, a start and a duration. Times are
  #                                 nanoseconds of the server's steady clock. All are then forgotten, as
  #                                 they are by parking.
  #
  # An instruction's position is that of its first byte among all of the session's code, counted from 1.
  #
  # The client picks storage ids, from 1 to 4,194,303, and may reuse a freed one. Id 0 is a storage
  # of no bytes that always exists. The table holds at most 4,096 signatures and 8 MiB.
  #
  # After `relative`, the ids in `allocate`, `free` and `run` are zigzag-coded differences, modulo
  # 4,194,304, from the id that last had the same role. The roles are `allocate`, `free`, and each
  # tensor operand and output of each signature in the table. Each starts at 0.
  #
  # A signature is everything about a call that stays the same from one step to the next:
  #
  #   signature = op:bytes device:uint defaultFloat:dtype flags:uint count:uint argument* outputs
  #               [digest:u64]
  #   outputs   = 0                 Not declared: the op can only be run by `ask`.
  #             | count+1 output*   The new tensors that the op returns, with lists flattened.
  #   output    = 0 | 1 layout      0 is an absent tensor.
  #   layout    = dtype rank:uint size:uint* stride:uint*      In elements; the rank is at most 64.
  #   dtype     = uint              A `DType`.
  #
  #   argument                      Its operand
  #    0 none
  #    1 boolean  uint
  #    2 integer  int
  #    3 integers count:uint int*
  #    4 text     bytes
  #    5 dtype    dtype
  #    6 device                     (stands for the signature's device)
  #    7 list     count:uint argument*   Those of its elements. Lists don't nest.
  #    8 tensor   flags:uint layout  uint 2*id, or uint 2*id+1 and a uint offset in elements
  #    9 host     wrapped:uint layout    The bytes of a small contiguous tensor in host memory.
  #   10 fresh    dtype             (an empty tensor for the op to resize and fill; it is an output,
  #                                  counted after those that the op returns)
  #   11 boolScalar                 uint
  #   12 intScalar                  int
  #   13 real                       f64
  #   14 complex                    f64 f64
  #
  # A signature's flags are 1 if it is seeded, plus twice the sum of the PyTorch settings that an
  # `aten::` op runs under. A server ignores those that it doesn't know.
  #
  #    1 deterministic algorithms    16 no cuDNN attention    256 no cuDNN
  #    2 which only warn             32 no math attention     512 deterministic cuDNN
  #    4 no flash attention          64 TF32 in matmul       1024 cuDNN's benchmark mode
  #    8 no efficient attention     128 TF32 in cuDNN        2048, 4096 exact sums of F16, of BF16
  #
  # The digest is of the op's schema in the client's PyTorch, and a server whose own differs fails the
  # op. It is the 64-bit FNV-1a of the parameters, ";", the returns and ";". Each of those is its type
  # as PyTorch prints it, then "!" if the op writes it, then ",". A `core::` op has none.
  #
  # A tensor's flags are its access (0 read, 1 update, 2 overwrite), plus 4 if it is lazily
  # conjugated, plus 8 if it is lazily negated. A wrapped host tensor is a number from the user's
  # program, which takes less part in type promotion than a tensor does.
  #
  # A call's operands are those of its arguments in order, then a u64 seed if the signature is
  # seeded, then a new storage id for each output that is not absent. Each output gets a storage of
  # its own, laid out as declared: the server copies a result whose strides differ, and fails the op
  # if its sizes or dtype do.
  #
  # A program is a sequence of ops that is sent once. The client picks its number, below 1,024. A
  # session's programs take at most 16 MiB together.
  #
  #   program    = slots:uint bound inputs:list outputs:list strides draws code:bytes
  #   bound      = count:uint (slot:uint id:uint)*
  #   list       = count:uint slot:uint*
  #   strides    = count:uint u64*                      One for each generator.
  #   draws      = count:uint (step:uint generator:uint)*
  #
  # Its code has a table of signatures of its own, and only the instructions `relative`, `define`,
  # `allocate` and `run`. The last two are its steps, counted from 0. Its storage ids are slots, from 1
  # to `slots`, and at most one step makes each, before any uses it. A slot that is in none of the
  # three lists is freed after its last use.
  #
  # A bound slot is a storage that exists when the program is defined. If that has been freed since,
  # a replay fails. A step that makes a bound slot overwrites the storage, which is poisoned until
  # then unless it has been written. The bytes of a `replay` are an id for each input, a new id for each
  # output, and a u64 state for each generator. Only a program without outputs can run more than once.
  #
  # A step that is among the draws adds its generator's state to its seed, and takes the SplitMix64
  # output for that sum. Each time through, a state then grows by its stride.
  #
  # Each step fails, or is skipped, as the same op would outside a program. All have the position of
  # the `replay`.

  packedLength @13 :UInt32;
  # Unless it is 0, `code` is the next piece of a zstd stream, flushed, and gives this many bytes of
  # instructions. The limit and the credit count those. Each connection has a stream of its own,
  # with a window of at most 1 MiB, and batches that are not packed take no part in it.

  paced @14 :Bool;
  # The call returns only once the devices have finished the batch's work. Later batches run meanwhile.
  # A client learns from such receipts how far behind a GPU is.

  data @2 :Data;
  # What the `write` instructions consume; at most `chunkBytes`.

  cached @10 :Data;
  cachedLength @11 :UInt32;
  # In place of `data`, a chunk of that length in the user's cache, by its digest. It costs the same
  # credit, since the client must keep the bytes for a `fetch`.
  #
  # A chunk is what one `write` takes, if that is 65,536 bytes or more. An upload is cut every
  # `chunkBytes` from its start. An index has 24 bytes for each chunk: its sample as a u64, and its
  # digest, which is the first 16 bytes of its SHA-256. The sample starts as the chunk's length n.
  # For i from 0 to 63 it is xored with the u64 at byte i * floor((n - 8) / 63), multiplied by
  # 0x9e3779b97f4a7c15 and rotated left by 29 bits.

  wait :union {
    # What a caller is waiting for, done after `code`.

    none @3 :Void;

    synchronize @4 :Void;
    # Waits until the session's devices are idle, and the thread's `inStream` calls have ended.

    read :group {
      storage @5 :UInt32;
      offset @6 :UInt64;
      length @7 :UInt32;
      # In bytes; at most `chunkBytes`.
    }

    ask @8 :Data;
    # Runs an op whose results the client can't predict: a uint signature number, the operands of
    # its arguments, its seed if any, then a uint count and that many new storage ids. The tensors
    # in `Receipt.results` take those ids in order. The ids left over, or all of them on a failure,
    # become empty storages, so the client frees each one whatever happens.

    memory @12 :UInt32;
    # For that device, four results: the bytes that the user may still allocate, and of how many; then
    # the bytes that the session has reserved, freed ones included, and the most that it has.

    store @15 :Data;
    # A `StoreRequest`, as a flat Cap'n Proto message.
  }
}

struct Receipt {
  failure @0 :Failure;
  # Set only if the batch has a `wait`, which is then not carried out.
  #
  # When an op fails, its outputs are poisoned, and an incident begins. An op with a poisoned input is
  # skipped: its outputs are poisoned too. Reading a poisoned storage always fails. Overwriting all of
  # it cures it.
  #
  # During an incident, every op that would change a written storage which is older than the incident
  # is skipped. So those storages stay as the failed op found them, as they would if the program had
  # stopped there. A storage whose update is skipped is held, which counts as poisoned until the
  # incident ends. If it had never been written, it is poisoned for good.
  #
  # A bad index fails its op in the same way on every device, though a server may go on with later ops
  # before its device has found that out.
  #
  # A wait reports the incident's first failure, and ends the incident. After `hold`, every wait reports
  # it until `recover`, which a client sends when its program has been told.
  #
  # Each of the client's threads has incidents of its own, which only its own waits report, so that
  # they don't get each other's errors. A thread that uses a storage which another's incident has held
  # or poisoned takes on that failure too. If one thread recovers from an incident that has skipped
  # another's updates, that other thread's next wait still reports it. Of more than 1,024 open
  # incidents, the oldest is forgotten.

  data @1 :Data;
  # For `read`.

  results @2 :List(Result);
  # For `ask`: one for each thing that the op returns and that is not one of its arguments, then one
  # for each `fresh` argument.

  cause @3 :UInt64;
  # Names the earlier failure that `failure` repeats, or is 0 if the wait itself has failed.

  isIncident @4 :Bool;
  # Whether `failure` is the thread's open incident.

  incidents @5 :List(Incident);
  # Those that have begun since the last receipt, in any thread. It is empty before `hold`.

  settled @6 :UInt64;
  # No incident will begin at this position or an earlier one.

  warnings @7 :List(Text);
  # What the batch's kernels have warned of: up to 16 different texts, of up to 1,024 bytes each.

  reply @8 :Data;
  # For `store`: a `StoreReply`, as a flat message of at most `maxReplyBytes`.
}

struct Incident {
  number @0 :UInt64;
  thread @1 :UInt64;
  position @2 :UInt64;
  # Of the first instruction that has failed or been skipped.
  cause @3 :UInt64;
  # The same for all the incidents that one failure has led to.
  failure @4 :Failure;
}

struct Failure {
  kind @0 :Kind;
  message @1 :Text;

  enum Kind {
    runtime @0;
    index @1;
    value @2;
    type @3;
    unsupported @4;
    outOfMemory @5;
    linearAlgebra @6;
    peer @7;
  }
}

struct Result {
  union {
    absent @0 :Void;
    tensor @1 :Layout;
    boolean @2 :Bool;
    integer @3 :Int64;
    real @4 :Float64;
    list @5 :UInt32;
    # A list, whose elements are the next so many results.
  }
}

struct Layout {
  dtype @0 :DType;
  sizes @1 :List(Int64);
  strides @2 :List(Int64);
}

enum DType {
  bool @0;
  u8 @1;
  u16 @2;
  u32 @3;
  u64 @4;
  i8 @5;
  i16 @6;
  i32 @7;
  i64 @8;
  f16 @9;
  bf16 @10;
  f32 @11;
  f64 @12;
  c32 @13;
  c64 @14;
  c128 @15;
  f8e4m3 @16;
  f8e5m2 @17;
}

# The store
#
# Each user has a store of named entries on the server's disk. An entry is one safetensors file, which
# shared/store/format.h specifies. The server writes its checksums, and a client deals only with its
# body, which is all that follows those. The first `header` bytes of the body are the rest of its JSON.
#
# A file is a storage id that stands for an open entry, or for a draft. To any other instruction it is
# a storage of no bytes, which is poisoned if the file has failed. `free` closes it. A `read` wait
# takes bytes of an entry's body, and `write` appends to a draft's. An entry stays as it was opened,
# whatever is saved under its name meanwhile.
#
# These instructions fail as ops do. `finish` counts as an update, so it is skipped in an incident. It
# has run when the entry is whole and on the disk. Until then the older entry of that name is untouched.
#
# A draft that `resumes` is kept if it is closed unfinished, and the next such draft of that name and
# size starts with its whole blocks. Its first `write` may be at the start of any of those.
#
# One op reads an entry, on any backend:
#
#   store::rows(file:tensor, picks:tensor or host tensor, position:integer, count:integer,
#               seed:none or int scalar) -> tensor
#
# The entry has `count` rows from that position on, each like a row of the contiguous output. `picks` is
# a contiguous vector of I32 or I64. Without a seed those are the numbers of the rows to take. With one
# they are places in an endless sequence of epochs, each of which has every row once, in the order that
# server/store/shuffle.h gives.

struct StoreRequest {
  union {
    list @0 :Text;
    # The next few entries, whose names come after this one in the order of their bytes.
    remove @1 :Text;
    # With any unfinished draft of that name.

    describe :group {
      file @2 :UInt32;
      firstBlock @3 :UInt64;
    }

    pull @4 :Pull;
    # Starts to fetch a model from the operator's hub, in place of any earlier pull of this session.
    progress @5 :Void;
    # Of that pull. It waits a moment for it to end, and fails if it has.
  }

  struct Pull {
    repository @0 :Text;
    revision @1 :Text;
    token @2 :Text;
  }
}

struct StoreReply {
  union {
    none @0 :Void;

    listing :group {
      entries @1 :List(Entry);
      # There are none once the list is complete.
      usedBytes @2 :UInt64;
      quotaBytes @3 :UInt64;
    }

    description :group {
      headerBytes @4 :UInt64;
      bodyBytes @5 :UInt64;
      checksums @6 :List(UInt64);
      # Of up to 8,192 blocks from `firstBlock` on. A draft has those of the blocks that it holds.
      header @10 :Data;
      # Of an entry, if there are no checksums to send: up to its first 120 KiB.
    }

    progress :group {
      doneBytes @7 :UInt64;
      totalBytes @8 :UInt64;
      name @9 :Text;
      # Of the model's entry, once that is whole.
    }
  }

  struct Entry {
    name @0 :Text;
    sizeBytes @1 :UInt64;
    savedAt @2 :Int64;
    # In seconds since 1970.
    isUnfinished @3 :Bool;
  }
}

# Groups
#
# A peer is one device of one session, and a node is all of a group's peers on one server. Clients
# agree on a `Roster`, and each gives it to its own worker. The workers then link to each other.
#
# Each worker dials each other one, through its supervisor, with the entry's `serverName`. Both ends
# present their keys. The dialler checks the other's pin, and sends the group's key. The other
# answers with the byte 1 if it has that group and the dialler's key is in its roster. Otherwise it
# answers 0 and closes, and the dialler tries again. So a ticket is of no use without a worker's key.
#
# A worker then sends on the connection that it dialled, in frames that are little-endian:
#
#   frame = kind:u8 queue:u8 from:u16 to:u16 piece:u16 tag:u32 wave:u32 length:u64 payload
#
#   0 declaration   Starts the sender's next call in the queue; the payload is as in `call` below.
#   1 chunk         At most 256 KiB of that call's data; shared/collective/runner.h says which.
#   2 grant         The receiver may send that call's waves below `wave`.
#   3 failure       The group is broken, and the payload says why. It is sent on both connections.
#   4 farewell      The sender has finished its calls, and will make no more.
#   5 heard         Answers a farewell.
#   6 heartbeat     Sent every second; see below.
#   7 invitation    To the backend's own collective: NCCL's id. A node's first rank sends it to the
#                   node's others, once, when they first agree on a call that uses it.
#   8 joined        To the node's others: the sender has joined that collective, or else the payload
#                   says why it can't. The call begins when all have joined, or with the schedules
#                   when one has failed.
#
# `from` and `to` are ranks. Queue 0 has the calls of the whole group, queue 1 what `from` sends to
# `to` with that tag, and queue 2 what it receives.
#
# A worker that can resume a link sends a heartbeat as its first frame, and after each MiB that it
# receives. Its payload is a u64 count of the other frames that it has had on the connections that the
# other dialled. The tag is 1 if those have been silent for a while. The other keeps its frames until
# then, and dials again if its connection breaks or seems to have. The answer is then the byte 2 and
# that count, and it sends the rest again. A worker whose first frame is any other can't resume.

struct Roster {
  key @0 :Data;
  # 16 random bytes that name the group.
  entries @1 :List(RosterEntry);
  # By rank; at most 1,024.
  timeoutMs @2 :UInt64;
  # How long a call waits for a peer to make it too, or for a step of its exchange. A link may be
  # silent for this long too, but for no less than 3 seconds and no more than 10.
  callsPeersRanks @3 :Bool;
  # For messages.
}

struct RosterEntry {
  id @0 :UInt32;
  node @1 :Data;
  # The pin of the peer's server.
  backend @2 :Text;
  device @3 :UInt32;
  address @4 :Text;
  # HOST:PORT.
  serverName @5 :Text;
  pin @6 :Data;
  # Of the peer's worker.
}

struct Strategy {
  kind @0 :Kind;
  arity @1 :UInt32;

  enum Kind {
    centralized @0;
    tree @1;
    ring @2;
    auto @3;
  }
}

struct CollectiveConfig {
  # As in teletensor/collective_config.h. The last four are all set or all absent.
  numDevices @0 :UInt32;
  localAllReduceStrategy @1 :Strategy;
  localReduceStrategy @2 :Strategy;
  localBroadcastStrategy @3 :Strategy;
  globalAllReduceStrategy @4 :Strategy;
  globalReduceStrategy @5 :Strategy;
  globalBroadcastStrategy @6 :Strategy;
  numNodes @7 :UInt32;
  globalAddress @8 :Text;
  nodeAddress @9 :Text;
  dataServicePort @10 :UInt16;
}

struct GroupRequest {
  key @0 :Data;
  rank @1 :UInt16;
  # A peer of this session.

  union {
    join :group {
      # Comes first. It ends when this worker's links are up, but later requests need not wait.
      roster @2 :Roster;
      brokenReport @3 :UInt64;
      # Is settled when the group breaks, with the failure, or else when the peer has left.
    }

    leave @4 :Void;
    # Ends once the peer's calls have, and the others have had all that it sent.

    abort @5 :Text;
    # Breaks the group, for this reason.

    call :group {
      # Calls match by their order. One runs once all its peers have made it, and fails for all of
      # them if they disagree or if one has a poisoned input. The group then goes on. A lost or late
      # peer breaks the group, and every call from then on fails.
      #
      # An instruction or a read that uses the same bytes waits for the call, unless both only read.

      declaration @6 :Data;
      # In the notation of `Batch.code`:
      #
      #   declaration = operation reduction:uint local:strategy global:strategy root:uint tag:uint
      #                 dtype shape:list inputs:list outputs:list flags:uint [device:bytes]
      #                 [kind:uint why:bytes]
      #   strategy    = kind:uint arity:uint
      #   list        = count:uint uint*
      #
      # The reductions are sum, mean, product, min, max, and, or and xor. `root` is a rank, or 1,024
      # for none. An input or output is that many items of the dtype and shape. The flags are 1 if
      # the peer discovers its outputs from the others and lists none, 2 if its backend's own
      # collective can do the call, and 4 if it can't do its part, in which case a `Failure` follows.
      # With 2, which the worker sets, comes the identity of its device. A node uses that collective
      # if all its peers have one, and no two the same. In a group of one node the worker adds 8 if
      # the peer's inputs, and its outputs, lie one after the other in memory. A send and a receive
      # match by their tag, and in other calls the peers must agree on it. Among n peers:
      #
      #   operation         inputs            outputs
      #    0 all-reduce     1                 1
      #    1 reduce         1                 1 at the root
      #    2 broadcast      1 at the source   1 at the others
      #    3 all-gather     1                 n
      #    4 reduce-scatter n                 1
      #    5 gather         1                 n at the root
      #    6 scatter        n at the root     1
      #    7 all-to-all     n                 n
      #    8 barrier
      #    9 send           1                                 to `root`
      #   10 receive                          1               from `root`

      inputs @7 :List(Place);
      outputs @8 :List(Place);

      discovered @9 :UInt32;
      # For a call that discovers its outputs: a storage of no bytes, which gets them all in a row.

      inStream @10 :Bool;
      # Its failure is an op's; see `Receipt.failure`. Otherwise it only poisons the outputs. Either
      # way, outputs that were partly written are poisoned.
    }
  }

  struct Place {
    storage @0 :UInt32;
    offset @1 :UInt64;
    # In bytes.
  }
}

struct Outcome {
  failure @0 :Failure;

  # What a call has discovered of its outputs.
  dtype @1 :DType;
  shape @2 :List(Int64);
  outputs @3 :List(Int64);
}
