@0xe38b6f41a97d5c02;
# Messages between the processes of one server, one to a packet on Unix sockets. They never cross
# the network, and both ends are the same program.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("teletensor::wire");

using import "teletensor.capnp".Device;
using import "teletensor.capnp".DeviceLoad;
using import "teletensor.capnp".Failure;
using import "teletensor.capnp".StoreReply;
using import "teletensor.capnp".StoreRequest;

struct ToWorker {
  union {
    start @0 :SessionStart;
    # Gives a spare worker its session. It comes with the user's ledger.
    cache @1 :UInt64;
    # Comes before that, with the user's cache, which may hold so many bytes.
    notice @4 :Text;
    connection @2 :Data;
    # Comes with a socket. Holds what the supervisor has already read from it.
    end @3 :Text;
    # The reason to give the client.
    peerConnection @5 :Data;
    # As `connection`, from another worker.
    dialled :group {
      # Comes with a socket, or a refusal, or neither if the worker should ask again.
      number @6 :UInt64;
      refusal @7 :Text;
    }
    selfTest @8 :Void;
    # In place of a session. The worker tries each backend on each device, sends its findings and
    # exits.
    parked @9 :Void;
    # Comes before `start`, with the file of the parked session that the worker is to wake.
    park :group {
      # Comes with an empty file. The worker answers with `parked` or `stays`.
      urgency @10 :Urgency;
      mostBytes @11 :UInt64;
    }
    room @12 :Bool;
    # Answers `needsRoom`, with whether a session has gone meanwhile.
    measure @13 :Void;
    # For a spare, which answers with `loads`.
  }
}

enum Urgency {
  absent @0;
  # Only if its client is still away, and its queue is empty.
  wanted @1;
  # Another session needs its memory. Its queue must be empty.
  overdue @2;
  # Its client has been away for its linger time. It stops at the next batch, or pass of a replay.
  stopping @3;
  # The same, since the server is stopping.
}

struct SessionStart {
  secretHash @0 :Data;
  peerAddress @1 :Text;
  peerName @2 :Text;
  ledgerRow @3 :UInt32;
  devices @4 :List(UInt32);
  # Positions in the worker's list. It puts the least loaded first.
  loads @5 :List(UInt64);
  # For each of those, the bytes that the server's sessions hold there.
  keepOrder @6 :Bool;
  limits @7 :List(UInt64);
  # In the order of `kLimitFields`; 0 for none.
  firstCore @8 :UInt32;
  # Where the user's `threads` cores start, among those that the server may use.
}

struct FromWorker {
  union {
    ready :group {
      pin @0 :Data;
      devices @1 :List(Device);
      whyNoLibtorch @9 :Text;
      protections @10 :Text;
      weaknesses @11 :Text;
      canReadKey @18 :Bool;
      # Although its operator has not turned isolation off.
    }
    failed @2 :Text;
    # Why it will never be ready.
    usage :group {
      # Sent every second during a session.
      ops @3 :UInt64;
      connected @4 :Bool;
      sentBytes @12 :UInt64;
      receivedBytes @13 :UInt64;
      idleSeconds @21 :UInt64;
      absentSeconds @22 :UInt64;
      detached @23 :Bool;
      replaysDone @24 :UInt64;
      replays @25 :UInt64;
    }
    order @14 :List(UInt32);
    # The session's devices, as it has put them.
    ending @5 :Text;
    # Why the session is over, for the log.
    dial :group {
      # Asks for a connection to another worker.
      number @6 :UInt64;
      address @7 :Text;
      serverName @8 :Text;
    }
    finding :group {
      grade @15 :UInt8;
      # A `Finding` of shared/base/findings.h.
      subject @16 :Text;
      text @17 :Text;
    }
    startCompiler @19 :Void;
    # Comes with a socket, on which the session's compiler is to serve. It replaces any earlier one.
    startKeeper @20 :Void;
    # The same for its keeper, which answers each `KeeperRequest`.
    parked @26 :Void;
    # The file is whole and on the disk. The worker now exits.
    stays @27 :Text;
    # Why it can't be parked, or nothing if it has just got work.
    woken @28 :Void;
    # The parked session's file is of no more use.
    needsRoom :group {
      device @29 :UInt32;
      # A position in the worker's list.
      isQuota @30 :Bool;
      # Only its own user's sessions are in the way.
    }
    outcome @31 :Text;
    # Comes before `ending`, when a detached session's queue has run. It is the first failure, if any.
    loads @32 :List(DeviceLoad);
    # In the order of its devices.
  }
}

struct KeeperRequest {
  union {
    open @0 :Text;
    # Its answer comes with the entry's file.
    create :group {
      # Its answer comes with the draft's file, which is locked while that stays open.
      name @1 :Text;
      sizeBytes @2 :UInt64;
      resumes @3 :Bool;
    }
    finish :group {
      name @4 :Text;
      draft @5 :Text;
    }
    sweep @6 :Void;
    # A draft has been closed unfinished.
    client @7 :StoreRequest;
  }
}

struct KeeperReply {
  failure @0 :Failure;
  draft @1 :Text;
  client @2 :StoreReply;
}

struct OperatorRequest {
  union {
    status @0 :Void;
    followState @1 :Void;
    # The users have changed.
    kick @2 :Text;
    # The start of a session's id.
    drain @3 :UInt32;
    # The deadline, in seconds.
    measure @4 :Void;
    # As `status`, with the devices' loads.
  }
}

struct OperatorReply {
  # The server's status after the request.
  json @0 :Text;
  refusal @1 :Text;
}
