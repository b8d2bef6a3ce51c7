// This is attention by the running softmax, which stores no matrix of scores. A workgroup takes four
// queries and THREADS columns of the result, and goes through the keys THREADS at a time. Each thread
// scores one key for all four queries, and then adds all of those keys' values to one column.

var<workgroup> key_shares: array<vec4<T>, THREADS>;
var<workgroup> top_scores: array<vec4<T>, 8>;

fn is_masked(score: T) -> bool { return T_is_inf(score) && T_sign_bit(score); }

fn score_of(product: T, mask_start: i32, query: i32, key: i32) -> T {
  let given = mask(mask_start + (query * p.mask_row) + (key * p.mask_step));
  if (p.causal != 0 && key > query) || MASK_FORBIDS { return -T_infinity(); }
  return (product * scale()) + MASK_BIAS;
}

fn scores_of(at: vec4i, rows: vec4i, key: i32) -> vec4<T> {
  var products = vec4<T>();
  for (var d = 0; d < p.depth; d++) {
    let places = at.x + (rows * p.queries_row) + (d * p.queries_step);
    let own = vec4<T>(queries(places.x), queries(places.y), queries(places.z), queries(places.w));
    products += own * keys(at.y + (key * p.keys_row) + (d * p.keys_step));
  }
  #for i 4
  products[$i] = score_of(products[$i], at.w, rows[$i], key);
  #end
  return products;
}

// A NaN need not win here, since its share will be NaN.
fn top_of_workgroup(scores: vec4<T>, lane: i32) -> vec4<T> {
  workgroupBarrier();
  key_shares[lane] = scores;
  workgroupBarrier();
  if lane < 8 {
    var top = scores;
    for (var i = lane + 8; i < THREADS; i += 8) { top = max(top, key_shares[i]); }
    top_scores[lane] = top;
  }
  workgroupBarrier();
  var top = top_scores[0];
  for (var i = 1; i < 8; i++) { top = max(top, top_scores[i]); }
  return top;
}

fn attend(group: i32, lane: i32) {
  let column = (group % p.across * THREADS) + lane;
  let first_row = group / p.across % p.down * 4;
  let batch = group / p.across / p.down;
  let at = origins(batch);
  let rows = min(first_row + vec4i(0, 1, 2, 3), vec4i(p.rows - 1));
  let visible = select(p.length, min(p.length, rows.w + 1), p.causal != 0);
  var top = vec4<T>(-T_infinity());
  var totals = vec4<T>();
  var sums = vec4<T>();
  for (var first = 0; first < visible; first += THREADS) {
    var scores = vec4<T>(-T_infinity());
    if first + lane < visible { scores = scores_of(at, rows, first + lane); }
    let next_top = max(top, top_of_workgroup(scores, lane));
    // A key that is masked has a share of -1, so that its value is left out even if it is NaN.
    var shares = vec4<T>();
    var fading = vec4<T>();
    #for i 4
    shares[$i] = select(T_quick_exp(scores[$i] - next_top[$i]), -1.0, is_masked(scores[$i]));
    fading[$i] = select(T_quick_exp(top[$i] - next_top[$i]), 1.0, is_masked(top[$i]));
    #end
    top = next_top;
    key_shares[lane] = shares;
    workgroupBarrier();
    var block_totals = vec4<T>();
    var block_sums = vec4<T>();
    for (var i = 0; i < min(THREADS, visible - first); i++) {
      let value = values(at.z + ((first + i) * p.values_row) + (min(column, p.width - 1) * p.values_step));
      let share = key_shares[i];
      let is_left_out = share == vec4<T>(-1.0);
      block_totals += select(share, vec4<T>(), is_left_out);
      block_sums += select(share * value, vec4<T>(), is_left_out);
    }
    totals = (totals * fading) + block_totals;
    sums = (sums * fading) + block_sums;
  }
  for (var i = 0; i < min(4, p.rows - first_row) && column < p.width; i++) {
    let result = select(sums[i] / totals[i], 0.0, T_is_zero(totals[i]));
    set_y((((batch * p.rows) + first_row + i) * p.width) + column, result);
  }
}
