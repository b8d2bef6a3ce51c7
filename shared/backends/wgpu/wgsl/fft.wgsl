// This is the Fourier transform of shared/kernels/fft.h. Complex numbers are pairs of elements.

fn root_element(point: i32) -> T {
  let turns = point / 2;
  let nearest = select(turns, turns - p.length, turns > p.length / 2);
  let direction = T_sincos(angle_step() * T(nearest));
  return select(direction.y, direction.x, (point & 1) != 0);
}

// Joins each `radix` transforms of `done` points into one.
fn join_transforms(group: i32, lane: i32) {
  let point = (group * THREADS) + lane;
  if point >= p.count { return; }
  let joined = p.done * p.radix;
  let position = point % p.length;
  let frequency = position % joined;
  let first = point - position + (position / joined * p.done) + (frequency % p.done);
  let turn = frequency * (p.length / joined);
  var total = vec2<T>();
  var angle = 0;
  for (var i = 0; i < p.radix; i++) {
    let at = 2 * (first + (i * (p.length / p.radix)));
    let root = vec2<T>(roots(2 * angle), roots((2 * angle) + 1));
    total += (x(at) * root) + (x(at + 1) * vec2<T>(-root.y, root.x));
    angle += select(turn - p.length, turn, angle < p.length - turn);
  }
  set_y(2 * point, total.x);
  set_y((2 * point) + 1, total.y);
}
