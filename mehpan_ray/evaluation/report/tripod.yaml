# The items of TRIPOD+AI (Collins et al., BMJ 2024;385:e078378) under their official numbers, paraphrased.
# `scope` limits an item to studies of development or of evaluation. `remainder` is what a run's answer cannot cover.
"1": {topic: "A title with the type of study, the population and the outcome", remainder: Name the population.}
"2": {topic: "An abstract, by the separate checklist for abstracts"}
3a: {topic: "The clinical setting, the reason for the model, and the models that exist"}
3b: {topic: "Who the model is for, who will use it, and at what point in care"}
3c: {topic: Known inequalities in health between social or demographic groups}
"4": {topic: "The aims: development, validation or both", remainder: State the clinical aim.}
5a: {topic: Where the data came from, remainder: "Say what kind of records these are, why they were used, and whom they represent."}
5b: {topic: When patients entered and were followed}
6a: {topic: "The type of care, and how many centres took part and where"}
6b: {topic: Who was eligible}
6c: {topic: "Treatments, and their role in the analysis", remainder: Describe the usual treatment of these patients.}
"7": {topic: Cleaning and checking of the data, remainder: Describe what was done before the extract was made.}
8a: {topic: The outcome and its horizon, remainder: "Say why it was chosen, and whether it is recorded alike in all groups."}
8b: {topic: "Who judged the outcome, if that took judgement"}
8c: {topic: Whether the outcome was assessed blind}
9a: {topic: How the candidate predictors were picked, scope: development}
9b: {topic: "What the predictors are, and when they were measured", remainder: Say how they were recorded.}
9c: {topic: "Who judged the predictors, if that took judgement"}
"10": {topic: "The sample size, and whether it suffices"}
"11": {topic: Missing data}
12a: {topic: How the patients were divided, scope: development}
12b: {topic: How predictors were coded and scaled, scope: development, remainder: Describe the coding of the model that you report.}
12c: {topic: "The models, their tuning and the internal validation", scope: development}
12d: {topic: How variation between centres or other clusters was measured}
12e: {topic: The measures and plots of performance}
12f: {topic: Any recalibration or other updating after evaluation, scope: evaluation}
12g: {topic: How the evaluated predictions were computed, scope: evaluation}
"13": {topic: Any correction for class imbalance}
"14": {topic: What was done about fairness, remainder: Say why these groups were examined.}
"15": {topic: "What the model returns, and how its threshold was set", scope: development, remainder: Justify the threshold clinically.}
"16": {topic: How the data for training and for evaluation differ}
"17": {topic: "Ethical approval, and consent or its waiver"}
18a: {topic: "Funders, and what part they had"}
18b: {topic: Each author's competing interests}
18c: {topic: "Where the protocol is, if there is one"}
18d: {topic: "The study's registration, if any"}
18e: {topic: Whether others can obtain the data}
18f: {topic: Whether others can obtain the code, remainder: Publish the study file and the search space.}
"19": {topic: What part patients and the public had in the study}
20a: {topic: "The flow of patients, their outcomes and their follow-up"}
20b: {topic: The patients' characteristics}
20c: {topic: The evaluation's patients beside those of development, scope: evaluation}
"21": {topic: The numbers of patients and cases in each analysis}
"22": {topic: The model in a form that others can apply, scope: development, remainder: Say who may have it and on what terms.}
23a: {topic: "Performance with intervals, overall and in subgroups"}
23b: {topic: How performance varied between clusters}
"24": {topic: "The results of updating, if any", scope: evaluation}
"25": {topic: What the results mean, remainder: "Relate them to earlier studies, and to fairness."}
"26": {topic: Limitations, remainder: "Add those of the data source, and their likely effect."}
27a: {topic: What to do with poor or missing inputs in use, scope: development}
27b: {topic: "What users must do, and what skill they need", scope: development}
27c: {topic: What research should follow}
