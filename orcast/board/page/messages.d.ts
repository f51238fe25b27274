// Generated from the pydantic models by `python -m tests.board.message_types`. Do not edit.

/** The response type of each GET endpoint that the pages call. */
export interface ApiResponses {
  me: Identity;
  service: ServiceStatus;
  case: CaseHistory;
  move: Advice;
  "add-on": Placements;
  lists: OpenLists;
  recovery: RecoveryForecast;
  day: DailyReviewSheet;
  entries: HistoryEntry[];
}

export interface Accuracy {
  cases: number;
  /** The mean absolute error of the expected end */
  error_minutes: number | null;
  /** The share of ends inside the 80% interval */
  coverage: number | null;
  /** Whether drift could be seen */
  enough_cases: boolean;
  /** A sentence for each way in which forecasts mislead */
  drift: Array<string>;
  /** The ranges are wider than they need be, which misleads nobody */
  cautious: boolean;
}

export interface Acknowledgement {
  at: string;
  by: string | null;
  alert_ids: Array<string>;
}

export interface ActionRequest {
  action: "acknowledge" | "unacknowledge" | "decline" | "relieved" | "unrelieved" | "closed" | "reopened" | "estimate" | "withdraw_estimate" | "undecline" | "accept" | "unaccept";
  room: string | null;
  shift_end: string | null;
  alert_id: string | null;
  case_id: string | null;
  minutes: number | null;
}

export interface Advice {
  case_id: string;
  room: string;
  to_room: string;
  /** The case that goes the other way, each taking the other's place */
  swap_with: string | null;
  /** The case that it goes before, if it does not go last */
  ahead_of: string | null;
  expected_start: string;
  /** The mean overtime saved in the two rooms; negative if it adds some */
  saves_minutes: number;
  reason: string;
  /** Why orcast would not advise it, whatever it saves */
  objection: string | null;
  before: Array<RoomEnd>;
  after: Array<RoomEnd>;
  /** The board has no model, so these differ from its forecasts */
  approximate: boolean;
}

export interface AdviceSettings {
  max_moves: number;
  least_saving_minutes: number;
  least_saving_today_minutes: number;
  surgeon_travel_minutes: number;
  notice_minutes: number;
  room_waits: number;
  overtime_cost: number;
  first_start: string;
  match_services: boolean;
}

export interface AlertRow {
  /** The key of the matching timeline row, or `site` */
  key: string;
  room: string | null;
  label: string;
  tone: "urgent" | "warning" | "calm" | "done";
  headline: string;
  reason: string;
  /** The probability of the overrun */
  chance: number | null;
  /** The messages of the other alerts */
  also: Array<string>;
  /** The shift end to relieve */
  relieve_at: string | null;
  is_closed: boolean;
  /** The unacknowledged alerts' ids */
  unseen: Array<string>;
  /** Set once all the alerts are acknowledged */
  seen: Acknowledgement | null;
  /** A recent relief that can still be undone */
  relief: HistoryEntry | null;
  /** It needs action, or its overrun is likely. Such a row is never collapsed */
  is_likely: boolean;
  /** The mean overtime from the shift end in the headline */
  overtime_minutes: number;
  /** The room should end near that shift end */
  is_about_to_finish: boolean;
  expected_end: string | null;
}

export interface CaseBar {
  id: string;
  /** The scheduled start */
  scheduled: number | null;
  unfamiliar: boolean;
  fallback: boolean;
  state: "finished" | "running" | "waiting" | "unstopped" | "stranded" | "left-out";
  start: number;
  end: number;
  /** The 10th percentile of the end */
  low: number | null;
  /** The 90th percentile of the end */
  high: number | null;
  as_of: number | null;
  estimate: EstimateMarker | null;
}

export interface CaseHistory {
  case_id: string;
  state: "waiting" | "running" | "finished" | "cancelled" | "abandoned" | "withdrawn";
  ended_at: string | null;
  steps: Array<ForecastStep>;
  /** Names in its record that the model ignores */
  ignored: Array<string>;
}

export interface CatchingUp {
  /** Messages read so far */
  read: number;
  unread: number;
  /** At the pace so far; null while the backlog is not shrinking */
  seconds_left: number | null;
}

export interface DailyReviewSheet {
  date: string;
  title: string;
  today: string;
  /** The review as an HTML fragment */
  sheet: string;
}

export interface Delay {
  case_id: string;
  /** How much later it should start */
  minutes: number;
}

export interface DestinationStatus {
  name: string;
  sent_count: number;
  failure_count: number;
  waiting_count: number;
}

export interface DiskStatus {
  used_bytes: number;
  free_bytes: number;
  total_bytes: number;
}

export interface EndTimeInterval {
  low: number;
  high: number;
}

export interface EndTimeQuantiles {
  low: number;
  high: number;
  lower_quartile: number;
  median: number;
  upper_quartile: number;
}

export interface EntryEffect {
  /** The event or drug */
  name: string;
  /** The median with its new records, minus the median without them */
  minutes: number;
}

export interface EstimateMarker {
  given: number;
  end: number;
}

export interface FeedStatus {
  topic: string;
  last_record_at: string | null;
}

export interface FileResult {
  name: string;
  read_at: string;
  /** Why the whole file was refused */
  error: string | null;
  /** New or changed records of current and future cases */
  sent_record_count: number;
  /** Past cases that were added for training */
  history_case_count: number;
  skipped_rows: Array<string>;
}

export interface FinishingCase {
  label: string;
  end: number;
}

export interface ForecastStep {
  as_of: string;
  low: string;
  expected_end: string;
  high: string;
  /** How much later the expected end is than in the step before */
  moved_minutes: number;
  /** Events and drugs documented since the step before */
  entries: Array<string>;
  /** The effect of each, if this minute was forecast live */
  entry_effects: Array<EntryEffect>;
}

export interface HistoryEntry {
  site: string;
  as_of: string;
  action: "acknowledge" | "unacknowledge" | "decline" | "relieved" | "unrelieved" | "closed" | "reopened" | "estimate" | "withdraw_estimate" | "undecline" | "accept" | "unaccept";
  room: string | null;
  shift_end: string | null;
  alert_id: string | null;
  /** Who made the entry: a person's name, or a token's */
  by: string | null;
  case_id: string | null;
  /** For `estimate`, how many more the room expects */
  minutes: number | null;
  /** The `Idempotency-Key` header of its request */
  idempotency_key: string | null;
  text: string;
  /** What to post to take it back, while it still stands */
  undo: ActionRequest | null;
}

export interface Identity {
  /** The name that goes on your entries */
  name: string;
  kind: "person" | "token" | "local";
  sites: Record<string, "read" | "write">;
}

export interface LiveModel {
  id: string;
  trained_at: string;
}

export interface MissingCase {
  case_id: string;
  site: string;
  room: string | null;
  scheduled_start: string | null;
  file_name: string;
  /** It has been cancelled. A case that has started never is */
  is_removed: boolean;
}

export interface MoveCard {
  id: string;
  type: "shift_overrun" | "finishing_soon" | "stale_case" | "stale_feed" | "move_case" | "recovery_full" | "relief" | "call_in" | "uncovered_room";
  state: "raised" | "cleared";
  site: string;
  room: string | null;
  case_id: string | null;
  as_of: string;
  shift_end: string | null;
  probability: number | null;
  expected_end: string | null;
  cause: "dead_feed" | "no_stop" | "stop_before_start" | "no_start" | "start_long_ago" | "start_in_future" | "clock_ahead" | "overlap" | "no_records" | "no_vitals" | "no_events" | "no_medications" | "no_bookings" | null;
  message: string;
  /** For `move_case`, where the case should go */
  to_room: string | null;
  /** For `move_case`, the overtime that it should save */
  saves_minutes: number | null;
  /** For `stale_feed`, when the last such record came */
  since: string | null;
  /** Why it was cleared; null while it is raised */
  reason: "relieved" | "unlikely" | "no_more_cases" | "room_closed" | "case_ended" | "case_moved" | "case_started" | "declined" | "withdrawn" | "corrected" | "records_resumed" | "replaced" | "expired" | "disabled" | "recomputed" | null;
  /** For `relief` and `call_in`, a hash of the id of each person concerned */
  staff_keys: Array<string>;
  acknowledged_at: string | null;
  acknowledged_by: string | null;
  /** The time of the current forecast, if it has one */
  current_as_of: string | null;
  current_probability: number | null;
  current_expected_end: string | null;
  current_message: string | null;
  status: "advised" | "accepted" | "overdue" | "failed" | "declined";
  decided_at: string | null;
  decided_by: string | null;
}

export interface OpenAlert {
  id: string;
  type: "shift_overrun" | "finishing_soon" | "stale_case" | "stale_feed" | "move_case" | "recovery_full" | "relief" | "call_in" | "uncovered_room";
  state: "raised" | "cleared";
  site: string;
  room: string | null;
  case_id: string | null;
  as_of: string;
  shift_end: string | null;
  probability: number | null;
  expected_end: string | null;
  cause: "dead_feed" | "no_stop" | "stop_before_start" | "no_start" | "start_long_ago" | "start_in_future" | "clock_ahead" | "overlap" | "no_records" | "no_vitals" | "no_events" | "no_medications" | "no_bookings" | null;
  message: string;
  /** For `move_case`, where the case should go */
  to_room: string | null;
  /** For `move_case`, the overtime that it should save */
  saves_minutes: number | null;
  /** For `stale_feed`, when the last such record came */
  since: string | null;
  /** Why it was cleared; null while it is raised */
  reason: "relieved" | "unlikely" | "no_more_cases" | "room_closed" | "case_ended" | "case_moved" | "case_started" | "declined" | "withdrawn" | "corrected" | "records_resumed" | "replaced" | "expired" | "disabled" | "recomputed" | null;
  /** For `relief` and `call_in`, a hash of the id of each person concerned */
  staff_keys: Array<string>;
  acknowledged_at: string | null;
  acknowledged_by: string | null;
  /** The time of the current forecast, if it has one */
  current_as_of: string | null;
  current_probability: number | null;
  current_expected_end: string | null;
  current_message: string | null;
}

export interface OpenList {
  day: string;
  room: string;
  expected_start: string;
  /** That the list then runs past its shift end */
  overrun_probability: number;
  added_overtime_minutes: number;
}

export interface OpenLists {
  timezone: string;
  /** The new case's median length */
  estimated_minutes: number;
  /** If false, `lists` has those in which it comes nearest to fitting */
  fits: boolean;
  /** By day, and then by `overrun_probability` */
  lists: Array<OpenList>;
}

export interface PanelSections {
  /** The ticks of the time axis */
  hours: Array<number>;
  running: Array<RoomsRunning>;
  relief: Array<Relief>;
  alerts: Array<OpenAlert>;
  "alert rows": Array<AlertRow>;
  finishing: Array<FinishingCase>;
  /** The latest actions */
  entries: Array<HistoryEntry>;
  accuracy: Accuracy;
  moves: Array<MoveCard>;
  services: Array<string>;
  /** The input names that the model ignores, with case counts */
  ignored: Array<[string, number]>;
  /** Today's waiting cases with no room */
  unplaced: number;
}

export interface Placement {
  room: string;
  expected_start: string;
  expected_end: string;
  waiting_minutes: number;
  added_overtime_minutes: number;
  /** The waiting cases that it would hold up, in any room */
  delays: Array<Delay>;
  /** The room is not in use, or its team has left, so a team must be found */
  needs_team: boolean;
  /** That its booked cases then run past its shift end */
  overrun_probability: number;
}

export interface Placements {
  /** Best first */
  rooms: Array<Placement>;
  /** Why each other room cannot take it */
  ruled_out: Record<string, string>;
  /** The minutes given, taken as the booked length */
  booked_minutes: number | null;
  /** The median length on which the ranking is based */
  estimated_minutes: number | null;
  /** The model does not know the procedure */
  unfamiliar: boolean;
}

export interface PlanSheet {
  version: 1;
  site: string;
  timezone: string;
  date: string;
  /** Null for a day that has not begun */
  as_of: string | null;
  summary: string;
  overtime_as_booked: number;
  overtime_planned: number;
  /** In order: each one's saving counts on those before it */
  moves: Array<Advice>;
  rooms: Array<PlannedRoom>;
  cases: Array<PlannedCase>;
  /** The most wrong first */
  wrong_bookings: Array<WrongBooking>;
  staffing: Array<Staffing>;
  notes: Array<string>;
  settings: AdviceSettings;
  /** On the board, the time of the bookings that it used */
  made_at: string | null;
  /** The length of the cases that no room can take. Both overtime figures include it */
  unplaced_minutes: number;
  /** The plan as an HTML fragment */
  sheet: string;
  /** The importer's messages about an uploaded file */
  remarks: Array<string>;
  /** The same plan as an .xlsx file, in Base64 */
  workbook: string;
  /** The recovery room's day, with the cases as booked */
  recovery: RecoveryForecast;
}

export interface PlannedCase {
  case_id: string;
  state: "waiting" | "running" | "finished" | "overdue" | "needs_room";
  procedure: string | null;
  booked_room: string | null;
  /** Null if it needs a room */
  room: string | null;
  scheduled_start: string | null;
  expected_start: string | null;
  expected_end: string | null;
  ready_by: string | null;
  /** When it would start if no move were made */
  start_as_booked: string | null;
  end_as_booked: string | null;
  scheduled_minutes: number | null;
  /** Where the plan puts a case that needs a room, and counts it */
  suggested_room: string | null;
  pinned: boolean;
  unfamiliar: boolean;
  surgeon: string | null;
  /** The start to book it for, if the plan changes that */
  new_start: string | null;
}

export interface PlannedRoom {
  room: string;
  as_booked: RoomEnd;
  planned: RoomEnd;
}

export interface PlaybackState {
  paused: boolean;
  /** Simulated seconds for each real one */
  speed: number;
  /** The day has been played to its end. It cannot be set */
  ended: boolean;
}

export interface RecoveryForecast {
  /** The site's name */
  site: string;
  /** The time of the forecast */
  as_of: string;
  /** The number of bays, if the settings give it */
  bays: number | null;
  /** Consecutive half hours, from the one that contains `as_of` */
  intervals: Array<RecoveryInterval>;
}

export interface RecoveryInterval {
  /** The start of the half hour */
  start: string;
  /** The end of the half hour */
  end: string;
  /** The mean number of cases that end in it, from now on */
  expected_arrivals: number;
  /** The mean number of patients at its end */
  expected_occupancy: number | null;
  /** The 10% quantile of that number */
  occupancy_low: number | null;
  /** The 90% quantile of that number */
  occupancy_high: number | null;
  /** The probability that every bay is then in use */
  full_probability: number | null;
}

export interface RefusedInput {
  source: string;
  at: string;
  reason: string;
}

export interface RejectionGroup {
  topic: string;
  reason: string;
  count: number;
  last_at: string;
}

export interface Relief {
  shift_end: string;
  rooms: Array<ReliefRoom>;
}

export interface ReliefRoom {
  room: string;
  probability: number;
  overtime_minutes: number;
  expected_end: string;
  /** It should end within `handover_minutes` of the handover */
  about_to_finish: boolean;
  relieved: boolean;
}

export interface RoomEnd {
  room: string;
  /** Null if it has nothing left to do */
  expected_end: string | null;
  low: string | null;
  high: string | null;
  /** Its first shift end at which it is not relieved */
  overtime_from: string | null;
  overrun_probability: number;
  /** The mean of those still to be worked */
  overtime_minutes: number;
}

export interface RoomOverrun {
  shift_end: string;
  probability: number;
  flag: boolean;
  /** The mean of the minutes past the shift end, counting none as zero */
  overtime_minutes: number;
  relieved: boolean;
}

export interface RoomsRunning {
  at: string;
  expected: number;
  low: number;
  high: number;
  /** That the count will be from `low` to `high` */
  chance: number;
}

export interface ServiceStatus {
  as_of: string;
  /** That of the requested site */
  timezone: string;
  /** The components that are failing, with their causes */
  problems: Array<string>;
  feeds: Array<FeedStatus>;
  rejections: Array<RejectionGroup>;
  refused: Array<RefusedInput>;
  workers: Workers | null;
  files: Array<FileResult>;
  missing_cases: Array<MissingCase>;
  training: TrainingStatus | null;
  disk: DiskStatus | null;
  destinations: Array<DestinationStatus>;
}

export interface Staffing {
  shift_end: string;
  until: string;
  rooms: number;
  /** How many should still be at work at the shift end */
  expected_rooms: number;
}

export interface Status {
  site: string;
  timezone: string;
  /** The time of the newest data */
  as_of: string | null;
  /** Its data is old, or its records have stopped */
  stale: boolean;
  /** If they have stopped, such as "No records since 10:00" */
  notice: string | null;
  /** If they have stopped, the time of the last */
  silent_since: string | null;
  demo: PlaybackState | null;
  /** The live model, and progress through any backlog */
  workers: Workers | null;
  /** Such as a refused export, or that there is no model */
  service_notice: string | null;
}

export interface TimelineRow {
  name: string;
  label: string;
  is_room: boolean;
  state: "waiting" | "running" | "turnover" | "done" | "closed";
  closed: boolean;
  /** For a closed room, the text that says how many cases need another room */
  stranded: string | null;
  as_of: number;
  end: EndTimeQuantiles | null;
  /** The end if no case is added to the schedule */
  listed_end: EndTimeInterval | null;
  shift_ends: Array<number>;
  overruns: Array<RoomOverrun>;
  cases: Array<CaseBar>;
}

export interface TrainingStatus {
  is_running: boolean;
  outcome: string | null;
  next_at: string;
}

export interface Workers {
  /** The newest first */
  models: Array<LiveModel>;
  catching_up: CatchingUp | null;
}

export interface WrongBooking {
  case_id: string;
  scheduled_minutes: number;
  suggested_minutes: number;
  /** The low end of its 80% range */
  low_minutes: number;
  high_minutes: number;
}
