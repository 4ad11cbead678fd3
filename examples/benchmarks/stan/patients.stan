data {
  int N;
  vector[3] centre;
  matrix[N, 7] t;
  matrix[N, 7] y;
}
parameters {
  vector[3] mean_;
  real<lower=0> sigma;
  vector<lower=0>[3] spread;
  real<lower=0> floor_;
  matrix[N, 3] own;
}
model {
  vector[N] gap = exp(mean_[1] + spread[1] * own[:, 1]);
  vector[N] ke = exp(mean_[2] + spread[2] * own[:, 2]);
  vector[N] ka = ke + gap;
  vector[N] height = 300 * exp(-mean_[3] - spread[3] * own[:, 3]) .* ka ./ gap;
  mean_ ~ normal(centre, 1);
  sigma ~ std_normal();
  spread ~ normal(0, 0.5);
  floor_ ~ std_normal();
  to_vector(own) ~ std_normal();
  for (j in 1:7) {
    vector[N] level = height .* (exp(-ke .* t[:, j]) - exp(-ka .* t[:, j]));
    y[:, j] ~ normal(level, floor_ + sigma * level);
  }
}
