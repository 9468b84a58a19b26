# What figures and the results page say about the papers. A new result needs no line here: it
# comes after these, under its caption's first sentence.
introduction: >-
  An independent reproduction of DeDES (Wang et al., TMLR 2023), which picks a team of uploaded
  models without data, and of pFedLA (Ma et al., CVPR 2022), which mixes a model for each client,
  layer by layer.

titles:
  claims_counted: Which of the papers' claims hold?
  claims: Every check of those claims
  claims_by_setting: Every check, in each setting alone
  dedes_table6: "DeDES Table 6: the accuracy of each method's team"
  dedes_row: "DeDES: one row of Table 6, on one market"
  dedes_row_sizes: "DeDES: that market's accuracy against team size"
  dedes_row_choices: "DeDES: its settings, reductions and clusterings on that market"
  dedes_row_claims: "DeDES: what that market says of the claims"
  dedes_row_runs: "DeDES: whether that market was trained by today's code"
  dedes_table1: "DeDES Table 1: who should represent a cluster"
  dedes_table2: "DeDES Table 2: the time to select a team"
  dedes_table3: "DeDES Table 3: the time of one prediction"
  dedes_table4: "DeDES Table 4: the total time"
  dedes_table5: "DeDES Table 5: datasets and markets"
  dedes_table7: "DeDES Table 7: the rank among all possible teams"
  dedes_table8: "DeDES Table 8: the ensemble against its student"
  dedes_table9: "DeDES Table 9: seven settings"
  dedes_table10: "DeDES Table 10: three clusterings beside the baselines"
  dedes_figure1: "DeDES Figure 1: the filter's threshold"
  dedes_figure2: "DeDES Figure 2: stacking several architectures"
  dedes_figure3: "DeDES Figure 3: accuracy against team size"
  dedes_figure4: "DeDES Figure 4: which layer represents a model"
  dedes_figure5: "DeDES Figure 5: which reduction"
  dedes_partitions: "DeDES: the clients' classes under each partition"
  dedes_training: "DeDES: the clients' learning curves"
  dedes_scores: "DeDES: what a model's score says"
  dedes_markets: "DeDES: the markets in numbers"
  dedes_filtered: "DeDES: how many models pass the filter"
  dedes_grid_search: "DeDES: the federated grid search"
  dedes_label_mixes: "DeDES: clusters beside the true label mixes"
  dedes_clustering: "DeDES: which clustering algorithm"
  dedes_shared_start: "DeDES: averaging from a shared initial model"
  dedes_clients: "DeDES: accuracy against the number of clients"
  dedes_diversity: "DeDES: the diversity of each team"
  dedes_break_even: "DeDES: when selecting pays for itself"
  dedes_timing: "DeDES: the time saved, calculated and measured"
  dense_curves: "DENSE: the student and the generator by round"
  dense_images: "DENSE: what the generator draws"
  dedes_privacy: "Privacy: two attacks and four defences"
  dedes_watermark: "Privacy: does a watermark survive?"
  pfedla_agreement: "pFedLA: how many of the published accuracies come out again?"
  pfedla_cells: "pFedLA: our accuracies against the published ones"
  pfedla_main_table1: "pFedLA's main Table 1: accuracy under split 1"
  pfedla_main_table2: "pFedLA's main Table 2: accuracy under split 2"
  pfedla_main_gaps: "pFedLA: how far each cell is from the paper's"
  pfedla_main_order: "pFedLA: does the methods' order agree with the paper's?"
  pfedla_protocols_cells: "pFedLA: which protocol would give the published accuracies?"
  pfedla_protocols_distance: "pFedLA: each protocol's distance from the paper"
  pfedla_protocols_leads: "pFedLA: can the protocols be told apart?"
  pfedla_protocols_controls: "pFedLA: the protocols on the paper's other datasets"
  pfedla_protocols: "pFedLA: every cell under every protocol"
  pfedla_protocols_fit: "pFedLA: choosing the pool's and the clients' sizes"
  pfedla_protocols_schedule: "pFedLA: the short schedule beside the long one"
  pfedla_main_table3: "pFedLA's main Table 3: keeping k layers"
  pfedla_main_figure5: "pFedLA's main Figure 5: one client's weights on its peers"
  pfedla_main_figure7: "pFedLA's main Figure 7: its weight on itself, by layer"
  pfedla_client_size: "pFedLA: how much data did a client have?"
  pfedla_client_size_fit: "pFedLA: choosing a client's size"
  pfedla_dominance: "pFedLA: how uneven was split 2?"
  pfedla_levelling: "pFedLA: had each curve levelled off?"
  pfedla_final: "pFedLA: every method at the last round"
  pfedla_comparison: "pFedLA: each method's accuracy in each setting"
  pfedla_gains: "pFedLA: paired gains over the other methods"
  pfedla_runs: "pFedLA: which runs have finished"
  pfedla_protocols_runs: "pFedLA: which of the protocols' runs have finished"
  pfedla_table1: "pFedLA Table 1: mixing only the heaviest M clients"
  pfedla_table2: "pFedLA Table 2: operations in one pass"
  pfedla_figure1: "pFedLA Figure 1: the hypernetwork"
  pfedla_figure2: "pFedLA Figure 2: split 1, few clients"
  pfedla_figure3: "pFedLA Figure 3: split 1, many clients"
  pfedla_figure4: "pFedLA Figure 4: split 2, few clients"
  pfedla_figure5: "pFedLA Figure 5: split 2, many clients"
  pfedla_figure6: "pFedLA Figure 6: whose layers a client takes"
  pfedla_partitions: "pFedLA: the clients' classes under each split"
  pfedla_kept_layers: "pFedLA: what keeping layers saves"
  pfedla_weights: "pFedLA: the weights against the clients' overlap"
  pfedla_self_weights: "pFedLA: a client's weight on itself, by round"
  pfedla_rates: "pFedLA: accuracy by hypernetwork rate"
  coverage: "Coverage (ours): accuracy against team size"
  coverage_field: "Coverage (ours) in the setting of other one-shot papers"
  coverage_field_leads: "Coverage (ours): its lead over their published figures"
  coverage_field_training: "Coverage (ours): does it help to change local training?"
  coverage_votes: "Coverage (ours): every selector under every vote"
  coverage_gains: "Coverage (ours): what its team and its vote each gain"
  coverage_row: "Coverage (ours): each vote on the market of that row"
  coverage_row_errors: "Coverage (ours): the error of its class shares there"
  coverage_other: "Coverage (ours) on data that it was not fitted to"
  coverage_other_gains: "Coverage (ours): its gain there over the mean probability"
  coverage_other_variants: "Coverage (ours): what its variants add there"
  coverage_other_errors: "Coverage (ours): the error of its class shares on that data"
  coverage_shares: "Coverage (ours): class shares read from a last layer"
  coverage_errors: "Coverage (ours): the error of those shares"
  your_method: "Your method: accuracy at the last round"
  your_gains: "Your method: its paired gain over each baseline"
  your_curves: "Your method: accuracy by round"
  your_selector: "Your selector: the accuracy of its team"
  your_hooks: "Your hooks: a local loss and a way to predict"
  your_vote: "Your hooks: a market's loss and a vote"

# Other names are printed with spaces for underscores, and (%) for _pct.
words:
  after_training_pct: After local training (%)
  validation_pct: On validation data (%)
  unseen_pct: On unseen images (%)
  halfway_pct: After half the rounds (%)
  leaked_pct: Test images trained on (%)
  down_mb: Sent down (MB)
  up_mb: Sent up (MB)
  traffic_mib: Sent both ways (MiB)
  traffic_pct: Of k = 0's traffic (%)
  upload_kB: Upload (kB)
  published_pct: Published (%)
  p_adjusted: Adjusted p
  hyper_lr: Hypernetwork rate
  kappa: Cohen's kappa
  kflops: Thousands of FLOPs
  membership_auc: Membership AUC
  rank_of_1024: Rank of 1,024
  total_seconds_100000_samples: Seconds for 100,000 samples
  tau: τ
  p_low: Low quantile
  p_high: High quantile
  # The parameters of a sweep, as its sweep.csv names them.
  param_K: Models in the team, K
  param_alpha: Evenness α
  param_epochs: Local epochs
  param_heatmap_rate: Hypernetwork rate
  param_lr: Learning rate
  param_m: Clients, m
  param_participation: Share of clients in a round
  param_s: Filter's factor s
  param_samples: Samples per client
  param_tau: Size threshold τ
  param_train: Training images per client

best:
  accuracy_pct: max
  weighted_accuracy_pct: max
  worst_tenth_pct: max
  rank_of_1024: min
  total_seconds_100000_samples: min

bounds: [Oracle, Best, Pooled]

timings: [dedes_table2, dedes_table3, dedes_table4, dedes_break_even, dedes_timing,
          claims_by_setting]  # which has the measured times of D14

optional: [Kernel-PCA (rbf), Kernel-PCA (linear), layer_1, fs_layer1, fs_layer4, measured_saving_pct]

samples: {EMNIST sample: EMNIST}

colours:
  DeDES: "#D55E00"
  DeDES (2022): "#EE9966"
  CV: "#0072B2"
  DS: "#009E73"
  RS: "#888888"
  AS: "#000000"
  LD: "#CC79A7"
  MeanAvg: "#999933"
  Oracle: "#000000"
  DENSE: "#44AA99"
  Model Ensemble: "#332288"
  Coverage: "#882255"
  DeDES team, our vote: "#56B4E9"
  Coverage, tempered: "#1965B0"
  Coverage, true counts: "#009E73"
  Pairs, tempered: "#5289C7"
  Mean probability: "#888888"
  FedAvg: "#777777"
  pFedLA: "#D55E00"
  pFedLA (top-M): "#AA4499"
  pFedLA (uploads): "#CC6677"
  Pooled: "#5C4B1E"
  HeurpFedLA: "#E69F00"
  pFedLA-Auto (ours): "#882255"
  Local: "#000000"
  FedAvg-FT: "#0072B2"
  Per-FedAvg: "#56B4E9"
  Per-FedAvg (HF): "#2A7F9E"
  pFedMe: "#009E73"
  pFedHN: "#CC79A7"
  FedBN: "#999933"
  FedRep: "#332288"
  FedFomo: "#44AA99"
  Ditto: "#117733"
  FedBABU: "#DDCC77"
  FedAvg-LA: "#6699CC"
  pFedLA-LA (ours): "#EE3377"

glossary:
  Reading the tables:
    ±: Half the 95% Student's t interval of the mean over seeds.
    seed: One repetition, with its own partition, initial models and batches.
    points: The difference between two percentages. In the CSV files a percentage's name ends in _pct.
    check: One number that tests a claim, or a part of it. P1a and P1b are checks of the claim P1.
    mixed, in part: A claim is mixed if some checks hold and some are contradicted. It holds in part, or is contradicted in part, if its other checks are undecided.
    effect, low, high: A claim's statistic and its 95% interval. It needs to be above or below a margin.
    holds: The whole interval is on the claim's side of the margin, and the adjusted p is under 0.05.
    contradicted: The same, on the other side.
    adjusted p: A t-test against the margin, corrected for all of one paper's claims by Benjamini and Hochberg's rule.
    settings agreeing: How many of a claim's settings reach its verdict alone, uncorrected. The verdict itself pools them.
    undecided: The interval spans the margin, the adjusted p is too high, or there are fewer than three seeds.
    negligible: The claim is undecided, but its whole interval lies within one point of zero.
    seeds needed: How many would decide the claim or show it negligible, if the mean and spread stayed as they are.
    not run: This folder has no data for the claim.
    †: A statement that the paper does not make.
    n/a: Was not run, or does not apply, such as averaging the weights of different architectures.
  Partitions:
    homo: The data is shuffled and cut into equal parts.
    iid-dq: "Quantity skew: shuffled, and cut into parts of very different sizes."
    noniid-lds: "Label skew: each class is cut at its own Dirichlet shares."
    noniid-l3: "Label skew: each client holds only three classes; likewise noniid-l8 and so on."
    split1: Each client holds a few classes in equal amounts.
    split2: Each client holds every class, some of them more often than the rest.
    rotated, permuted: Four groups of clients, each with its own turn of the images, or its own shift of the labels.
    α: The Dirichlet concentration, 0.4 unless it is given. Lower means more skew.
    overlap: Client i holds classes i to i + 3.
    twins: The same, but client 1 has client 0's classes, and client 2 three of them.
  Picking a team:
    market: The models that m clients each trained alone and uploaded once.
    m, K: The number of models in a market, and the number in the team that votes.
    score: A model's accuracy on its own client's validation data.
    DeDES: Drops low scores, clusters the last layers, and takes one model from each cluster.
    DeDES (2022): DeDES under its authors' earlier settings, which made the published Table 6.
    draw: One random team of RS, or one start of k-means. A method's score is its mean over draws.
    DeDES_CV, DeDES_data: DeDES, always taking a cluster's best score, or always its most data. DeDES_mixed is the paper's rule.
    τ, the two quantiles, s: DeDES's settings. The first decides between score and data, and the others set the filter's threshold δ.
    CV: "Cross-validation: the K best scores."
    DS: "Data selection: the K largest training sets."
    RS: "Random selection: K models drawn at random."
    AS: "All selection: all m models vote."
    LD: "Label distribution: DeDES on the clients' private class counts."
    FedAvg, MeanAvg: One model, the average of the weights by data size, or equally.
    Oracle: One model trained on everybody's data.
    Best: The best team in hindsight, chosen on the test set.
    DENSE: Distils all m models (the Model Ensemble) into one student, on generated images.
    Coverage: Our method. It picks and votes by the class shares that it reads from last layers.
    Pairs: Our other selector, which covers pairs of classes in place of single ones.
    tempered: Our vote on softened probabilities, multiplied by the vote by counts.
    by counts: A member's say on a class is its part of the team's samples of that class.
    FedOV: Members learn an extra output for "unknown", and so abstain on what they never saw.
    PCA: Principal component analysis. Kernel-PCA does it through a kernel, such as the radial basis function (rbf).
    kappa: Cohen's measure of two models' agreement beyond chance.
    AUC: The chance that an attack ranks a training sample above another one. 0.5 is a coin toss.
  Personalizing:
    pFedLA: Sends each client its own mix of everyone's layers, with weights α that a hypernetwork learns.
    HeurpFedLA: pFedLA, where a client keeps its k most personal layers.
    M: The number of clients that top-M aggregation mixes.
    pFedLA-Auto: Our variant, with no rate to tune, and fine-tuned.
    pFedLA (top-M), (uploads): Two other readings of who is mixed, namely the M heaviest clients, or those of the last round.
    cell: One accuracy in the paper's Tables 1 and 2, for one method, dataset, split and number of clients.
    fitted: A cell of Local. We chose the clients' data to match these, so they are no evidence.
    short: With fewer rounds than the paper's.
    EMNIST sample: 28,000 of the 280,000 images of EMNIST Digits.
    Pooled: One model trained on the clients' data together, as a yardstick.
    Local: Each client trains alone.
    FedAvg-FT: The averaged model, after local fine-tuning.
    Per-FedAvg: A meta-learnt model after one local step; first-order, or Hessian-free (HF).
    pFedMe: A personal model, held near the shared one by a penalty.
    pFedHN: A model written by one hypernetwork that all clients share.
    FedBN: The averaged model, with each client's own batch normalisation.
    FedRep: The averaged body, with each client's own last layer.
    FedFomo: A model trained from the peers that did best on the client's held-out data.
    Ditto: A personal model that is trained beside the averaged one, and held near it.
    FedBABU: The averaged body under a fixed last layer, then fine-tuned.
    FedAvg-LA, pFedLA-LA: With logit adjustment, in which each client adds its own class prior. The second is ours.
    Sent down, sent up: Megabytes sent to and from clients over the whole run.
    Worst tenth: The mean accuracy of the worst tenth of the clients.
    ρ: Spearman's rank correlation.
    FLOPs: Floating-point operations.
